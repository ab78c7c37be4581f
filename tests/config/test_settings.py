import pytest
from celery import Celery

from onceproof import Onceproof, SetupError
from onceproof.config.settings import load_settings


def test_a_keyword_wins_over_celerys_configuration_and_that_over_the_environment(monkeypatch):
    monkeypatch.setenv("ONCEPROOF_LEASE_TTL", "1.5")
    conf = {"onceproof_lease_ttl": 2}
    assert load_settings({"lease_ttl": 3}, conf).lease_ttl == 3
    assert load_settings({}, conf).lease_ttl == 2
    assert load_settings({}, {}).lease_ttl == 1.5


def test_configuration_that_is_loaded_after_onceproof_counts():
    class Config:
        onceproof_schema = "later"

    app = Celery(set_as_current=False)
    once = Onceproof(app)
    app.config_from_object(Config)
    assert once._services.settings.schema_name == "later"


@pytest.mark.parametrize("ttl", [0, None, -1, float("nan"), float("inf"), True, "soon"])
def test_a_lease_that_could_not_work_is_refused_at_start(ttl):
    with pytest.raises(SetupError, match=r"lease_ttl must .*Onceproof\(lease_ttl"):
        Onceproof(Celery(set_as_current=False), lease_ttl=ttl)


def test_a_bad_setting_is_blamed_on_its_source(monkeypatch):
    with pytest.raises(SetupError, match="onceproof_schema in Celery's configuration"):
        load_settings({}, {"onceproof_schema": 'x"; DROP SCHEMA public; --'})
    monkeypatch.setenv("ONCEPROOF_LEASE_TTL", "0")
    with pytest.raises(SetupError, match="the variable ONCEPROOF_LEASE_TTL"):
        load_settings({}, {})


def test_a_misspelt_setting_names_the_right_one():
    with pytest.raises(SetupError, match="Did you mean 'database_url'"):
        load_settings({"databse_url": "postgresql://"}, {})


@pytest.mark.parametrize("name", ["database_url", "listen_url", "lease_url"])
def test_a_url_of_the_wrong_kind_is_refused_without_its_password(name):
    with pytest.raises(SetupError, match=name) as refusal:
        load_settings({name: "mysql://shop:hunter2@db/shop"}, {})
    assert "hunter2" not in str(refusal.value)
    assert refusal.value.__suppress_context__


def test_settings_do_not_show_passwords():
    settings = load_settings({"database_url": "postgres://shop:hunter2@db/shop"}, {})
    assert "hunter2" not in f"{settings} {settings!r}"


def settings_of(conf=None, namespace=None, **keywords):
    app = Celery(set_as_current=False)
    app.config_from_object(type("Config", (), conf or {}), namespace=namespace)
    return Onceproof(app, **keywords)._services.settings


@pytest.mark.parametrize(
    ("written", "namespace", "meant"),
    [
        ("onceproof_lease_tll", None, "onceproof_lease_ttl"),
        ("onceproof_shcema", None, "onceproof_schema"),
        ("CELERY_ONCEPROOF_NAMESPCE", "CELERY", "CELERY_ONCEPROOF_NAMESPACE"),
        ("ONCEPROOF_NAMESPACE", "CELERY", "CELERY_ONCEPROOF_NAMESPACE"),
    ],
)
def test_a_mistyped_entry_in_celerys_configuration_names_the_right_one(written, namespace, meant):
    with pytest.raises(SetupError, match=f"no setting {written}. Did you mean {meant}"):
        settings_of({written: "5"}, namespace)


def test_a_mistyped_variable_is_refused_unless_its_setting_has_a_value(monkeypatch, caplog):
    monkeypatch.setenv("ONCEPROOF_DATABSE_URL", "postgresql://shop:hunter2@db/shop")
    with pytest.raises(SetupError, match=r"Did you mean ONCEPROOF_DATABASE_URL\?$"):
        settings_of()
    assert settings_of(database_url="postgresql://db/shop").database_url
    assert "ONCEPROOF_DATABSE_URL" in caplog.text
    assert "hunter2" not in caplog.text


def test_only_a_variable_that_may_be_meant_for_a_setting_is_warned_about(monkeypatch, caplog):
    theirs = ("TRACEBACK", "PORT", "FLOWER_SERVICE_HOST", "DB_PORT_5432_TCP_ADDR")
    for name in (*theirs, "SCHEMA", "LEASE_SECONDS"):
        monkeypatch.setenv(f"ONCEPROOF_{name}", "text")
    settings_of({"CELERY_ONCEPROOF_POOL_SIZE": 3, "CELERY_ONCEPROOF_NAMESPACE": None}, "CELERY")
    [warning] = caplog.messages
    assert "no setting ONCEPROOF_LEASE_SECONDS. Did you mean ONCEPROOF_LEASE_" in warning
