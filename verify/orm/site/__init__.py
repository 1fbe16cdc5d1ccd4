"""A Django project, which gets its database and its cache from $SEAWALL_TEST_SITE."""
