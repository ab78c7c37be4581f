"""The revisions. Their ids count up, so they compare as text."""

HEAD = "0018"
