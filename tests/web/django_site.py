"""A Django site that checks itself under both interfaces."""

import sys

import httpx
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse, StreamingHttpResponse
from django.middleware.csrf import get_token
from django.urls import path
from starlette.testclient import TestClient

from seawall import Cache
from seawall.web import ASGIPageCache, WSGIPageCache

MIDDLEWARE = ["django.middleware.csrf.CsrfViewMiddleware"]
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="for a test", MIDDLEWARE=MIDDLEWARE)
cache = Cache(f"{sys.argv[1]}?timeout=10", namespace=sys.argv[2])
prices = {1: 10}


@cache.cached("price:{id}", ttl="5m")
def price(id):
    return prices[id]


urlpatterns = [
    path("products/<int:id>", lambda _, id: HttpResponse(str(price(id)))),
    path("products/form", lambda request: HttpResponse(get_token(request))),
    path("products/export", lambda _: StreamingHttpResponse(iter("ab"))),
]


def check(client):
    def twice(url):
        first = client.get(url)
        client.cookies.clear()
        second = client.get(url)
        client.cookies.clear()
        return first.text, second.text, second.headers["cache-status"].endswith("hit")

    for prices[1] in 11, 12:
        price.invalidate(1)
        assert twice("/products/1") == (str(prices[1]), str(prices[1]), True)
    one, other, hit = twice("/products/form")
    assert one != other and not hit
    assert twice("/products/export") == ("ab", "ab", False)
    assert twice("/products/none/such")[2]


routes = {"/products/*": "5m"}
wsgi = httpx.WSGITransport(WSGIPageCache(get_wsgi_application(), cache, routes))
check(httpx.Client(transport=wsgi, base_url="http://wsgi.test"))
print("wsgi")
check(TestClient(ASGIPageCache(get_asgi_application(), cache, routes)))
print("asgi")
