import os

from psycopg.conninfo import conninfo_to_dict

_server = conninfo_to_dict(os.environ["DJANGO_DATABASE_URL"])
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _server["dbname"],
        "USER": _server["user"],
        "PASSWORD": _server["password"],
        "HOST": _server["host"],
        "PORT": _server["port"],
        "OPTIONS": {"sslmode": "prefer"},
    },
    "archive": {"ENGINE": "django.db.backends.sqlite3", "NAME": "archive.sqlite3"},
}
INSTALLED_APPS = ["apps.django_shop"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
USE_TZ = os.environ.get("DJANGO_USE_TZ") != "no"
TIME_ZONE = "Asia/Tokyo"
CELERY_ONCEPROOF_MAX_BATCH = 77
