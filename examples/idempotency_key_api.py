"""An endpoint that takes an Idempotency-Key header from several tenants.

    uvicorn idempotency_key_api:api
    celery -A idempotency_key_api:app worker

It expects a table `accounts (tenant text, token_sha256 text, cents bigint)`.
"""

import os
from hashlib import sha256
from typing import Annotated

from celery import Celery
from fastapi import Depends, FastAPI, Header, HTTPException
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field
from sqlalchemy import create_engine, make_url, text

from onceproof import KeyConflict, Onceproof, State, current_operation

DATABASE_URL = make_url(os.environ["ONCEPROOF_DATABASE_URL"]).set(drivername="postgresql+psycopg")
SECONDS_TO_WAIT = 10

api = FastAPI()
app = Celery("idempotency_key_api")
once = Onceproof(app)
engine = create_engine(DATABASE_URL)


class Withdrawal(BaseModel):
    cents: int = Field(gt=0, lt=2**31)


# The tenant is part of the key, so no tenant can use up or read another's.
@once.task(key="withdrawal:{tenant}:{request}", effect="transactional")
def withdraw(tenant, request, cents):
    left = current_operation().session.scalar(
        text("""
            UPDATE accounts SET cents = cents - :cents
            WHERE tenant = :tenant AND cents >= :cents RETURNING cents
        """),
        {"tenant": tenant, "cents": cents},
    )
    # A refusal is a result too: a repeat gets it again, even if the money has arrived since.
    return None if left is None else {"withdrawn": cents, "left": left}


def authenticate(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]):
    query = text("SELECT tenant FROM accounts WHERE token_sha256 = :digest")
    with engine.connect() as connection:
        if tenant := connection.scalar(query, {"digest": digest(bearer.credentials)}):
            return tenant
    raise HTTPException(401, headers={"WWW-Authenticate": "Bearer"})


@api.post("/withdrawals")
def create_withdrawal(
    withdrawal: Withdrawal,
    tenant: Annotated[str, Depends(authenticate)],
    idempotency_key: Annotated[str, Header()] = "",
):
    key = idempotency_key.strip('"')  # the draft puts it in quotes, and many clients do not
    if not key:
        return problem(400, "Send an Idempotency-Key header.")
    try:
        operation = once.enqueue(withdraw.s(tenant, digest(key), withdrawal.cents))
        # Only the first request waits for the worker.
        operation = once.operations.wait(operation.key, SECONDS_TO_WAIT if operation.created else 0)
    except KeyConflict:
        return problem(422, "This Idempotency-Key was used for another request.")
    except TimeoutError:
        if operation.created:
            return JSONResponse({"detail": "Send the same request again for its result."}, 202)
        return problem(409, "The request with this Idempotency-Key is still in progress.")
    if operation.state is not State.SUCCEEDED:
        return problem(500, "The withdrawal failed, and nothing was taken.")
    if operation.result is None:
        return problem(402, "The account holds too little.")
    return JSONResponse(operation.result, 201)


def digest(secret):
    return sha256(secret.encode()).hexdigest()


def problem(status, title):
    body = {"status": status, "title": title}
    return JSONResponse(body, status, media_type="application/problem+json")
