"""No message shows a password. These URIs are only parsed, and nothing connects to them."""

import pytest
import requests
import sqlalchemy
from hypothesis import given
from hypothesis import strategies as st

import orchestrator
from orchestrator.tracking.location import address_of, censored, shown

# Only the passwords have a Z, and it stands on both sides of each of their signs.
passwords = st.lists(st.sampled_from([*"@:/?#&=%[]\\' é", "://", "%40", "?pwd="]), max_size=4).map(
    lambda signs: "Z".join(["", *signs, ""])
)
FORMS = (
    "http://me:{}@localhost:1/mlflow",
    "https://{}@localhost",
    "postgresql+psycopg2://me:{}@localhost:1/runs",
    "postgresql://me@localhost:1/runs?password={}",
    "postgresql:///runs?user=me&sslpassword={}&sslmode=require",
    "mysql://me:{0}@localhost/runs?passwd={0}",
    "mssql+pyodbc:///?odbc_connect=UID%3Dme%3BPWD%3D{}",
)


def quotations(uri):
    """What the libraries make of it, right or wrong."""
    yield f"request to {uri}/api failed, and so did '{uri}'"
    try:
        if uri.startswith("http"):
            yield requests.Request("GET", uri).prepare().url
        else:
            url = sqlalchemy.make_url(uri)
            yield f'cannot reach "{url.host}" for {url.database} at {url}'
    except ValueError as error:
        yield str(error)


@pytest.mark.parametrize("form", FORMS)
@given(passwords)
def test_no_part_of_a_password_is_shown(form, password):
    uri = form.format(password)
    assert "Z" not in shown(uri)
    assert shown(uri).startswith(form.partition("//")[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", uri)
        for text in quotations(uri):
            assert "z" not in censored(text).lower()


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("postgresql://me:a@b/c@host:1/runs", "postgresql://***@host:1/runs"),
        (
            "postgresql://host/runs?user=me&password=a",
            "postgresql://host/runs?***",
        ),
        ("sqlite:////home/me@lab/password=a/mlflow.db", None),
        ("postgresql://host/runs?sslmode=require", None),
        ("http://host:5000/mlflow", None),
    ],
)
def test_the_rest_is_shown(uri, expected, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert shown(uri) == (expected or uri)
    assert censored(f"{uri} is down: ask you@work") == f"{expected or uri} is down: ask you@work"


@pytest.mark.parametrize("login", ["", "me:word@", "me:pass@word@"])
def test_a_browser_gets_the_address_without_the_login(login):
    assert address_of(f"https://{login}host:1/team@lab/") == "https://host:1/team@lab"


def test_a_uri_that_cannot_be_parsed_is_bad_input(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://me:Z@Z:Z@localhost/runs")
    with pytest.raises(ValueError, match=r"cannot read MLflow at postgresql://\*\*\*@local") as bad:
        orchestrator.results()
    assert "Z" not in str(bad.value)
