"""The app that compose.yaml runs. Its servers come from the environment."""

from celery import Celery
from celery.utils.log import get_task_logger

from onceproof import Onceproof

app = Celery("shop")
once = Onceproof(app)
logger = get_task_logger(__name__)


@once.task(key="receipt:{order_id}")
def send_receipt(order_id):
    logger.info("Sending the receipt for order %s", order_id)  # Your mail call goes here.
    return {"order": order_id, "sent": True}
