import os

SECRET_KEY = os.environ["DJANGO_SECRET_KEY"]
ALLOWED_HOSTS = ["localhost"]
INSTALLED_APPS = ["shop"]
ROOT_URLCONF = "shop.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
# The host, user and password come from PGHOST, PGPORT, PGUSER and PGPASSWORD.
DATABASES = {
    "default": {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
}

CELERY_BROKER_URL = os.environ["CELERY_BROKER_URL"]
STRIPE_API_URL = os.environ["STRIPE_API_URL"]
STRIPE_API_KEY = os.environ["STRIPE_API_KEY"]
EMAIL_HOST = os.environ["EMAIL_HOST"]
EMAIL_PORT = int(os.environ["EMAIL_PORT"])
