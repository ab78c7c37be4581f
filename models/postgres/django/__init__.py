"""Django's connections. Imported only in a Django project."""
