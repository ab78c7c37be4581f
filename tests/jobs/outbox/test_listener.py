from contextlib import closing

from onceproof.jobs.outbox.listener import Listener
from onceproof.models.postgres.connections import Server
from support.waiting import eventually


def test_one_listener_leads_and_another_takes_over_when_it_goes(sandbox):
    server = Server(sandbox.database_url)
    with closing(Listener(server, "a")) as first, closing(Listener(server, "a")) as second:
        assert (first.wait(0), second.wait(0)) == (True, True)
        assert (first.follows(), second.follows()) == (False, True)
        first.close()
        eventually(lambda: not second.follows(), "the second to lead")
        assert second.is_listening
