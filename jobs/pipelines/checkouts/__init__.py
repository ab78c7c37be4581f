"""The git repositories that command pipelines keep on a host."""
