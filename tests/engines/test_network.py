"""The proxy, where its connections come through the guest's channel."""

import hashlib

import pytest

from support import web
from support.certificates import certify
from support.command import printed
from support.engines import ENGINES, on_engine
from support.users import USERS

AT_ONCE = """
import concurrent.futures, hashlib, socket
def download(_):
    return hashlib.md5(web.urlopen(URL + "/mebibytes?3", bytes(1 << 20)).read()).hexdigest()
print(*set(concurrent.futures.ThreadPoolExecutor(8).map(download, range(16))))
print(socket.socket().connect_ex(("127.0.0.1", PORT)) != 0)
"""


@pytest.mark.parametrize("user", USERS[:1], ids=str)
@pytest.mark.parametrize("name", ENGINES)
def test_the_allow_list_and_secrets_work_in_a_container(shutfast, scratch, name):
    certificate = certify(scratch, "site")
    box = on_engine(shutfast, scratch, name).with_env(SSL_CERT_FILE=certificate[0], KEY="the value")
    with web.site() as site, web.site() as unlisted, web.site(certificate) as keyed:
        code = web.fetching(keyed.url, unlisted.url, headers="{'Authorization': os.environ['KEY']}")
        code += f"URL, PORT = {site.url!r}, {site.port}{AT_ONCE}print(os.environ)"
        result = box.python(code, "--allow-host", site.host, "--secret", f"KEY@{keyed.host}")
    reached, refused, digest, no_way_around, environment = printed(result).splitlines()
    assert (reached, "403" in refused, no_way_around) == ("hello", True, "True")
    assert digest == hashlib.md5(web.MEBIBYTE * 3).hexdigest()
    assert [len(seen.body) for seen in site.seen] == [1 << 20] * 16
    assert (keyed.seen[0].headers["Authorization"], unlisted.seen) == ("the value", [])
    assert "the value" not in environment
    assert result["blocked_hosts"][0]["grant"] == unlisted.host
