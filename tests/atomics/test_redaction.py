import pytest

from seawall import LockLost, LockTimeout, OutOfBounds, RequestMismatch
from seawall.atomics.redaction import redacted
from verify.servers.rigs import eventually

TOKEN = "sk_live_4eC39HqLyjWDarjt"


@pytest.mark.parametrize("name", ["orders:42", "nightly-invoice-export:2027-01-02", "failed-logins:ann"])
def test_an_ordinary_name_is_shown_as_it_is(name):
    assert redacted(name) == name


@pytest.mark.parametrize("secret", [TOKEN, f"Bearer {TOKEN}", "abcdefghijklmnopqrstuvwxyzabcdef", "eyJhbGc.eyJzdWI.Sf"])
def test_what_could_be_a_secret_is_hashed(secret):
    shown = redacted(f"user:{secret}:7")
    assert shown.startswith("user:<") and shown.endswith(">:7") and secret[-8:] not in shown
    assert shown != redacted(f"user:{secret}x:7")


def test_no_error_log_or_repr_shows_a_token(boxed, sandbox, styled, caplog):
    quota, counter = boxed.quota("api", limit=5, per="1h"), boxed.counter(f"uses:{TOKEN}", minimum=0)
    lock = boxed.lock(f"refresh:{TOKEN}", timeout=0, renew=False, on_lost=tuple)
    held = lock.acquire()
    quota.take(TOKEN, 1, "id")
    texts = [repr([counter, lock, held, boxed.atomic(TOKEN), boxed.quota(TOKEN, limit=1, per=1)])]
    for error, call in [
        (RequestMismatch, lambda: styled(quota).take(TOKEN, 2, "id")),
        (OutOfBounds, lambda: styled(counter).add(-1)),
        (LockTimeout, styled(lock).acquire),
        (LockLost, lambda: (sandbox.advance("1m"), held.check())),
    ]:
        with pytest.raises(error) as caught:
            call()
        texts.append(str(caught.value))
    eventually(lambda: "'refresh:<" in caplog.text)
    assert not [text for text in (*texts, caplog.text) if TOKEN in text]
