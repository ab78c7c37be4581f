pytest_plugins = ["support.fixtures", "support.hooks"]
