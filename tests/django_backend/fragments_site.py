"""Pages that share a `{% cache %}` fragment, with the backend in a namespace of its own."""

import sys

import django
from django.conf import settings
from django.core.cache import cache as fragments
from django.core.cache.utils import make_template_fragment_key
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.template import Context, Template
from django.test import RequestFactory
from django.urls import path

from seawall.web import WSGIPageCache

posts = ["old"]


def view(request, name):
    template = Template("{% load cache %}{% cache 600 posts %}{{ posts.0 }}{% endcache %}")
    return HttpResponse(template.render(Context({"posts": posts})))


urlpatterns = [path("<name>", view)]


def get(app, url):
    """The body, and whether it was a hit."""
    headers = {}
    environ = RequestFactory().get(url).environ
    body = b"".join(app(environ, lambda _, given, *__: headers.update((k.lower(), v) for k, v in given)))
    return body.decode(), "hit" in headers.get("cache-status", "")


def main(url, namespace):
    backend = {"BACKEND": "seawall.django.backend.SeawallCache", "LOCATION": url}
    settings.configure(
        SECRET_KEY="only for this test",
        ALLOWED_HOSTS=["testserver"],
        ROOT_URLCONF=__name__,
        INSTALLED_APPS=["seawall.django"],
        TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates"}],
        SEAWALL={"URL": url, "NAMESPACE": namespace},
        CACHES={"default": {**backend, "OPTIONS": {"namespace": f"{namespace}-backend"}}},
    )
    django.setup()
    from seawall.django import cache

    origin = get_wsgi_application()
    site = WSGIPageCache(origin, cache, {"/*": "1h"})
    assert [get(site, "/a") for _ in range(3)] == [("old", False), ("old", False), ("old", True)]
    assert [get(site, "/b") for _ in range(2)] == [("old", False), ("old", True)]

    posts[0] = "new"
    fragments.delete(make_template_fragment_key("posts"))
    assert get(origin, "/a") == ("new", False)  # which fills the fragment outside any load
    assert [get(site, page) for page in ("/a", "/b", "/a", "/b")] == [("new", False)] * 2 + [("new", True)] * 2


if __name__ == "__main__":
    main(*sys.argv[1:])
