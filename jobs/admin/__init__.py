"""Operating: what the API, the commands and the tab read and decide."""
