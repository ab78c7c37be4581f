from urllib.parse import urlsplit

import pytest
from celery import Celery

from onceproof import Onceproof, OnceproofError


@pytest.mark.parametrize(
    ("part", "told"),
    [
        ({"query": "bogus=1"}, "the option 'bogus'"),
        ({"path": "/absent"}, r"does not exist\. Correct the database_url"),
    ],
)
def test_a_wrong_url_is_told_by_its_cause(sandbox, part, told):
    url = urlsplit(sandbox.database_url)._replace(**part).geturl()
    app = Celery("shop", broker=sandbox.redis_url, set_as_current=False)
    with pytest.raises(OnceproofError, match=told):
        Onceproof(app, database_url=url).migrate()
