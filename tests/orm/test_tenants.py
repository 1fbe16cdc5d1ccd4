"""Connections whose schema, role or settings differ from one caller to the next."""

import contextlib
import functools
import json
from contextvars import ContextVar

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy.ext.asyncio import create_async_engine

from seawall.orm import catalog
from seawall.orm.assignments import assignments
from seawall.orm.keys import Key
from seawall.outbox import install
from seawall.sqlalchemy import create_outbox, engines, watch
from tests.orm.marks import blocking, on_mariadb, on_postgresql, on_sqlite
from tests.orm.test_isolation import statements
from verify.orm import store
from verify.servers.rigs import eventually

tenant = ContextVar("tenant", default=None)
VARY = {"vary": {"tenant": tenant.get}}
TENANTS = ("acme", "globex")
TABLES = (
    "CREATE TABLE {0}.invoice (id INT PRIMARY KEY, who VARCHAR(9), n INT DEFAULT 0)",
    "CREATE TABLE {0}.line (id INT, FOREIGN KEY (id) REFERENCES {0}.invoice (id) ON DELETE CASCADE)",
    "INSERT INTO {0}.invoice (id, who) VALUES (1, '{0}'), (2, '{0}')",
    "INSERT INTO {0}.line VALUES (2)",
)
POLICIES = (
    "CREATE ROLE member; CREATE ROLE acme; CREATE ROLE globex",
    "CREATE TABLE note (id INT PRIMARY KEY, tenant TEXT); INSERT INTO note VALUES (1, 'acme'), (2, 'globex')",
    "ALTER TABLE note ENABLE ROW LEVEL SECURITY",
    "CREATE POLICY p ON note USING (tenant IN (current_setting('app.tenant', true), current_user))",
    "CREATE FUNCTION me() RETURNS text STABLE LANGUAGE sql AS $$ SELECT current_setting('app.user_id', true) $$",
    "CREATE VIEW mine AS SELECT me() FROM note",
    "CREATE FUNCTION enter(t text) RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.tenant', t, true) $$",
    "GRANT ALL ON note, mine, product TO PUBLIC",
)
INVOICE, NOTES = "SELECT who FROM invoice WHERE id = 1", "SELECT min(tenant) FROM note"


@pytest.fixture(scope="module")
def shared(servers):
    made = {}

    def get(kind):
        if kind not in made:
            made[kind] = store.Store(servers(kind).create())
            made[kind].refill()
            for name in TENANTS:
                made[kind].sql(f"CREATE SCHEMA {name}", *(each.format(name) for each in TABLES))
            if kind == "postgresql":
                made[kind].sql(*POLICIES)
        return made[kind]

    yield get
    for kind, each in made.items():
        each.sql(
            *(["DROP OWNED BY member, acme, globex", "DROP ROLE member, acme, globex"] * (kind == "postgresql")),
            *(f"DROP SCHEMA {name}" + " CASCADE" * (kind == "postgresql") for name in TENANTS),
        )
        each.close()


@pytest.fixture
def tenants(shared, kind):
    return shared(kind)


def reader(app, sql):
    return app.cached(sql.replace(":", ""), ignore=["session"])(lambda session: session.scalar(sa.text(sql)))


def visit(app, name, setup, work):
    """One request of a tenant's, whose `setup` is a statement or a function."""

    def request():
        tenant.set(name)
        with app.Session.begin() as session:
            if callable(setup):
                setup(session)
            elif setup:
                session.execute(sa.text(setup.format(name)), {"t": name})
            return work(session)

    return app.run(request)


def on_the_drivers_cursor(sql):
    return lambda session: session.connection().connection.cursor().execute(sql.format(tenant.get()))


def member(apps, tenants, style, **options):
    app = apps(tenants, style, **options)

    @sa.event.listens_for(app.engine, "connect")
    def assume_role(connection, _):
        connection.cursor().execute("SET ROLE member")
        connection.commit()

    return app


WAYS = [
    ("postgresql", "SET search_path = {}, public", INVOICE),
    ("postgresql", "SET LOCAL statement_timeout = 0; SET LOCAL SCHEMA '{}'", INVOICE),
    ("postgresql", "SELECT set_config('search_path', :t, true)", INVOICE),
    ("postgresql", on_the_drivers_cursor("SET LOCAL search_path = {}"), INVOICE),
    ("postgresql", "SET LOCAL ROLE {}", NOTES),
    ("postgresql", on_the_drivers_cursor("SET LOCAL ROLE {}"), NOTES),
    ("postgresql", "SET LOCAL app.tenant TO '{}'", NOTES),
    ("postgresql", "SELECT enter(:t)", NOTES),
    ("postgresql", on_the_drivers_cursor("SET LOCAL app.tenant = {}"), NOTES),
    ("postgresql", "SELECT set_config('my.tenant', :t, false)", "SELECT current_setting('my.tenant')"),
    ("mariadb", "USE {}", "SELECT SQL_CALC_FOUND_ROWS who AS row_count FROM invoice"),
    ("mariadb", on_the_drivers_cursor("USE {}"), INVOICE),
    ("mariadb", "SET @tenant_id = :t", "SELECT @tenant_id"),
]


@pytest.mark.parametrize(("kind", "setup", "read"), WAYS)
def test_no_tenant_gets_anothers_rows(apps, tenants, style, setup, read, caplog):
    if style == "async" and ";" in str(setup):
        setup = setup.partition(";")[2]  # asyncpg takes no scripts
    make = functools.partial(member, apps, tenants, style) if read == NOTES else functools.partial(apps, tenants, style)
    for app, loads in (make(), 4), (make(cache=VARY), 2):
        function = reader(app, read)
        assert [visit(app, name, setup, function) for name in TENANTS * 2] == [*TENANTS * 2]
        assert app.loads == loads and caplog.text.count("vary={") == 1


@pytest.mark.parametrize("kind", ["postgresql", "mariadb"])
def test_schema_translate_map(apps, tenants, style, caplog):
    invoice = sa.Table("invoice", sa.MetaData(), sa.Column("id", sa.Integer), sa.Column("who", sa.String))

    def translate(session):
        session.connection(execution_options={"schema_translate_map": {None: tenant.get()}})

    for app, loads in (apps(tenants, style), 4), (apps(tenants, style, cache=VARY), 2):
        function = app.cached("who", ignore=["session"])(lambda session: session.scalar(sa.select(invoice.c.who)))
        assert [visit(app, name, translate, function) for name in TENANTS * 2] == [*TENANTS * 2]
        assert app.loads == loads and caplog.text.count("schema_translate_map was changed") == 1


@on_postgresql
@pytest.mark.parametrize("event", ["after_begin", "checkout", "connect"])
def test_a_listener_that_runs_inside_the_load_is_not_the_loaders_own(apps, tenants, style, event):
    app = apps(tenants, style, engine={"poolclass": sa.NullPool})
    if event == "after_begin":
        sa.event.listen(app.Session, event, lambda _, __, to: to.exec_driver_sql(f"SET search_path = {tenant.get()}"))
    else:
        sa.event.listen(app.engine, event, lambda to, *_: to.cursor().execute(f"SET search_path = {tenant.get()}"))
    function = reader(app, INVOICE)
    if event == "connect":  # it takes two connections to see that they differ
        visit(app, "acme", None, function), visit(app, "globex", "SELECT 1", lambda _: None)
    assert [visit(app, name, None, function) for name in TENANTS * 2] == [*TENANTS * 2]


@pytest.mark.parametrize(("kind", "enter"), [("postgresql", "SET LOCAL search_path = {}"), ("mariadb", "USE {}")])
def test_a_field_of_the_key_does_as_well_as_a_context(apps, tenants, style, enter):
    app = apps(tenants, style)
    who = app.cached("who:{name}", ignore=["session"])(lambda session, name: session.scalar(sa.text(INVOICE)))
    assert [visit(app, name, enter, lambda session: who(session, tenant.get())) for name in TENANTS * 2] == [
        *TENANTS * 2
    ]
    assert app.loads == 2 and visit(app, "globex", enter, lambda session: who(session, "acme")) == "globex"


@on_postgresql
def test_a_context_excuses_only_its_own_setting(apps, tenants, style, caplog):
    app = member(apps, tenants, style, cache=VARY)
    mine, notes = reader(app, "SELECT * FROM mine"), reader(app, NOTES)

    def log_in(session, name):
        statements("SET LOCAL app.tenant = acme")(session)
        session.connection().connection.cursor().execute(f"SET LOCAL app.user_id = {name}")
        return mine(session), notes(session)

    for name in "acme", "bob":
        assert visit(app, "acme", None, lambda session: log_in(session, name)) == (name, "acme")  # noqa: B023
    assert app.loads == 3 and "vary={'user': function}" in caplog.text


CLOCKS = {
    "postgresql": ("SET TIME ZONE 'Etc/GMT-2'", "RESET ALL", "SELECT CAST(to_timestamp(0) AS text)"),
    "mariadb": (
        "SET @@session.time_zone = '+02:00'",
        "SET time_zone = DEFAULT",
        "SELECT CAST(from_unixtime(9) AS char)",
    ),
    "sqlite": ("PRAGMA case_sensitive_like = 1", "PRAGMA case_sensitive_like = 0", "SELECT 'a' LIKE 'A'"),
}


def test_a_changed_caller_gets_no_hit_that_another_has_stored(app, kind):
    change, undo, read = CLOCKS[kind]
    function = reader(app, read)
    usual = visit(app, None, None, function)

    def work(session):
        assert function(session) == function.plain(session) != usual
        statements(undo)(session)
        assert function(session) == usual

    visit(app, None, change, work)
    assert visit(app, None, None, function) == usual and app.loads == 2


def test_what_a_caller_leaves_on_a_pooled_connection_is_not_stored(app, kind):
    change, undo, read = CLOCKS[kind]
    function = reader(app, read)
    left = visit(app, None, change, function.plain)
    assert visit(app, None, None, function) == left
    app.write(undo)
    assert visit(app, None, None, function) != left


def test_settings_that_need_no_key(app, kind, caplog):
    change, undo, read = CLOCKS[kind]
    harmless = {
        "postgresql": ["SET LOCAL statement_timeout = 9999", "SET application_name = a", "SET LOCAL audit.actor = 7"],
        "mariadb": ["SET max_statement_time = 99, @audit_user = 7"],
        "sqlite": ["PRAGMA busy_timeout = 9999"],
    }
    own = app.query("own", lambda session, _: statements(change, read, undo)(session)[1].scalar())
    assert app.loaded(own, 1, 1) == [1]
    app.run(app.engine.dispose)
    function = reader(app, "SELECT price FROM product WHERE id = 1")
    assert [visit(app, None, statements(*harmless[kind]), function) for _ in "12"] == [10, 10]
    assert app.loads == 2 and not caplog.text


def test_what_every_connection_gets_is_no_change(app, kind, caplog):
    change, _, read = CLOCKS[kind]

    @sa.event.listens_for(app.engine, "connect")
    def set_up(connection, _):
        connection.cursor().execute(change)
        connection.commit()

    function = reader(app, read)
    assert visit(app, None, None, function) == visit(app, None, change, function)
    assert app.loads == 1 and not caplog.text


@on_postgresql
def test_a_schema_that_is_created_after_the_first_connection(apps, own, caplog):
    app = apps(own, engine={"connect_args": {"options": "-c search_path=acme"}})
    for statement in "CREATE SCHEMA acme", "CREATE SCHEMA globex", *(t.format(n) for n in TENANTS for t in TABLES):
        app.write(statement)
    assert app.loaded(app.query("who", store.rows(INVOICE)), 1, 1) == [1] and not caplog.text


@pytest.mark.parametrize(("kind", "enter"), [("postgresql", "SET LOCAL search_path = {}"), ("mariadb", "USE {}")])
def test_an_object_that_was_read_in_an_earlier_transaction(apps, tenants, style, enter):
    class Invoice:
        pass

    columns = sa.Column("id", sa.Integer, primary_key=True), sa.Column("who", sa.String)
    sa.orm.registry().map_imperatively(Invoice, sa.Table("invoice", sa.MetaData(), *columns))

    def request(app, who, name):
        tenant.set(name)
        with app.Session(expire_on_commit=False) as session:
            statements(enter.format(name))(session)
            invoice = session.get(Invoice, 1)
            session.commit()
            return who(invoice)

    for app, loads in (apps(tenants, style), 4), (apps(tenants, style, cache=VARY), 2):
        who = app.cached("who:{invoice.id}")(lambda invoice: invoice.who)
        assert [app.run(request, app, who, name) for name in TENANTS * 2] == [*TENANTS * 2] and app.loads == loads


@on_postgresql
def test_a_key_field_that_has_expired(apps, tenants, style):
    app = apps(tenants, style)

    @app.cached("of:{product.price}", ignore=["session"])
    def who(session, product):
        session.expire(product)
        return session.scalar(sa.text(INVOICE))

    def work(session):
        return who(session, session.get(store.Product, 1))

    assert [visit(app, name, "SET LOCAL search_path = {}, public", work) for name in TENANTS] == [*TENANTS]


@on_sqlite
@blocking
def test_an_attached_file(apps, plain, style, tmp_path):
    app = apps(plain, style, engine={"poolclass": sa.NullPool})
    function = reader(app, "SELECT file FROM pragma_database_list WHERE name = 'own'")
    for name in TENANTS:
        assert visit(app, name, f"ATTACH '{tmp_path}/{{}}.db' AS own", function).endswith(f"{name}.db")


ENTER = {"postgresql": "SET LOCAL search_path = {}", "mariadb": "USE {}"}


@pytest.mark.parametrize("kind", list(ENTER))
def test_tenants_do_not_invalidate_each_other(apps, tenants, style, kind, monkeypatch):
    app, writer = apps(tenants, style, cache=VARY), apps(tenants, style)
    row, lines = reader(app, "SELECT n FROM invoice WHERE id = 1"), reader(app, "SELECT count(*) FROM line")

    def reloads():
        found = []
        for name in TENANTS:
            for label, function in ("row", row), ("lines", lines):
                before = app.loads
                assert visit(app, name, ENTER[kind], function) == visit(app, name, ENTER[kind], function.plain)
                found += [f"{name} {label}"] * (app.loads - before)
        return found

    def write(name, *texts, enter=ENTER[kind]):
        visit(writer, name, enter, statements(*texts))

    count = "UPDATE invoice SET n = n + 1 WHERE id = 1"
    write("acme", count), write("globex", count), reloads()
    readings, read = [], catalog.read
    monkeypatch.setattr(catalog, "read", lambda *given, **how: readings.append(1) or read(*given, **how))
    write("acme", count)
    assert reloads() == ["acme row"]
    write("globex", count, enter=on_the_drivers_cursor(ENTER[kind]))
    assert reloads() == ["globex row"]
    write("globex", "DELETE FROM invoice WHERE id = 2", "INSERT INTO invoice (id, who) VALUES (2, 'globex')")
    assert reloads() == ["globex lines"]
    write("globex", "INSERT INTO line (id) VALUES (2)", "UPDATE invoice SET n = n + 1")
    assert reloads() == ["globex row", "globex lines"] and not readings
    write("acme", count.replace("invoice", "globex.invoice"))
    assert reloads() == ["globex row"]


@pytest.mark.parametrize("kind", list(ENTER))
def test_tables_that_are_named_with_their_schema(apps, tenants, style, kind):
    app = apps(tenants, style)
    counts = app.query("n", lambda session, t: session.scalar(sa.text(f"SELECT n FROM {t}.invoice WHERE id = 1")))
    joined = app.query("both", store.rows("SELECT n, price FROM acme.invoice i, product p WHERE i.id = 1 AND p.id = 1"))
    app.loaded(counts, *TENANTS), app.ask(joined, 1)
    app.write("UPDATE globex.invoice SET n = n + 1 WHERE id = 1")
    assert app.loaded(counts, *TENANTS) == ["globex"]
    visit(app, "acme", ENTER[kind], statements("UPDATE invoice SET n = n + 1 WHERE id = 1"))
    assert app.loaded(counts, *TENANTS) == ["acme"]
    app.run(app.engine.dispose), app.ask(joined, 1), app.write("UPDATE product SET price = price + 1 WHERE id = 1")
    assert app.ask(joined, 1)[1] and not app.loaded(counts, *TENANTS)


@on_postgresql
def test_a_reader_that_knows_of_only_one_tenant(apps, own):
    own.sql("CREATE SCHEMA acme", *(each.format("acme") for each in TABLES))
    app = apps(own)
    counts = app.query("n", store.rows("SELECT n FROM acme.invoice WHERE id = :v"))
    app.ask(counts, 1)
    own.sql("CREATE SCHEMA globex", *(each.format("globex") for each in TABLES))
    apps(own).write("UPDATE acme.invoice SET n = 1 WHERE id = 1")
    assert app.ask(counts, 1) == (["(1,)"], True)


@on_mariadb
def test_a_tenants_database_that_differs_from_the_others(apps, tenants):
    tenants.sql("CREATE TRIGGER globex.t AFTER INSERT ON globex.line FOR EACH ROW UPDATE invoice SET n = n + 1")
    app = apps(tenants, cache=VARY)
    row = reader(app, "SELECT n FROM invoice WHERE id = 1")
    before = [visit(app, name, "USE {}", row) for name in TENANTS]
    visit(app, "globex", "USE {}", statements("INSERT INTO line (id) VALUES (NULL)"))
    assert [visit(app, name, "USE {}", row) for name in TENANTS] == [before[0], before[1] + 1]
    tenants.sql("DROP TRIGGER globex.t")


@on_postgresql
def test_the_outbox_with_and_without_the_schema(apps, own, namespace):
    for name in TENANTS:
        own.sql(f"CREATE SCHEMA {name}", *(each.format(name) for each in TABLES))
    with own.engine.begin() as connection:
        create_outbox(connection)
    engines.opener(own.engine)(lambda link: install.run(link, install.statements(link, namespace, ["invoice"])))
    app = apps(own, relay=True)
    acme, globex = (app.query(name, store.rows(f"SELECT n FROM {name}.invoice WHERE id = :v")) for name in TENANTS)

    def reloads_after(statement):
        app.ask(acme, 1), app.ask(globex, 1), own.sql(statement)
        eventually(lambda: not own.sql("SELECT 1 FROM seawall_outbox"))
        return app.ask(acme, 1)[1], app.ask(globex, 1)[1]

    assert reloads_after("UPDATE acme.invoice SET n = 5 WHERE id = 1") == (True, False)
    # As release 0.2 wrote them.
    for payload in {"names": ["sql:", "sql:invoice", "sql:invoice.id=1"]}, {"table": "invoice", "new": {"id": 1}}:
        row = f"INSERT INTO seawall_outbox VALUES ('{namespace}', 'a', 1, '{json.dumps(payload)}')"
        assert reloads_after(row) == (True, True)


@on_postgresql
def test_a_write_under_row_level_security_names_its_rows(apps, tenants):
    app = member(apps, tenants, "def", cache=VARY)
    note, enter = reader(app, "SELECT tenant FROM note WHERE id = 1"), "SET LOCAL app.tenant = {}"
    assert visit(app, "acme", enter, note) == "acme"
    visit(app, "globex", enter, statements("UPDATE note SET tenant = 'globex' WHERE id = 2"))
    assert (visit(app, "acme", enter, note), app.loads) == ("acme", 1)
    visit(app, "acme", enter, statements("UPDATE note SET id = 3 WHERE id = 1"))
    assert visit(app, "acme", enter, note) is None
    tenants.sql("UPDATE note SET id = 1 WHERE id = 3")


@on_postgresql
@pytest.mark.parametrize(
    ("policies", "is_narrow"),
    [
        (["owner = current_setting('app.tenant')::int"], True),
        (["nullif(current_setting('app.tenant', true), '') = owner::text"], True),
        (["owner <= current_setting('app.tenant')::int + 1"], False),
        (["owner <> current_setting('app.tenant')::int"], False),
        (["owner = current_setting('app.tenant')::int", "owner = 2"], False),
    ],
)
def test_a_policy_counts_as_a_condition(apps, tenants, policies, is_narrow):
    tenants.sql(
        "DROP TABLE IF EXISTS memo; CREATE TABLE memo (id INT PRIMARY KEY, owner INT); GRANT ALL ON memo TO PUBLIC",
        "ALTER TABLE memo ENABLE ROW LEVEL SECURITY",
        *(f"CREATE POLICY p{n} ON memo USING ({policy})" for n, policy in enumerate(policies)),
    )
    app, owner = member(apps, tenants, "def", cache=VARY), apps(tenants, cache=VARY)
    own, every = reader(app, "SELECT count(*) FROM memo"), reader(owner, "SELECT count(id) FROM memo")

    def count(process, function):
        before, enter = process.loads, "SET LOCAL app.tenant = {}"
        assert visit(process, 1, enter, function) == visit(process, 1, enter, function.plain)
        return process.loads > before

    assert count(app, own) and count(owner, every)
    owner.write("INSERT INTO memo (id, owner) VALUES (1, 2)")
    assert count(app, own) != is_narrow and count(owner, every)
    owner.write("UPDATE memo SET owner = 1 WHERE id = 1")
    assert count(app, own) and not count(app, own)


@pytest.mark.parametrize(
    ("setting", "value", "context", "fields", "expected"),
    [
        ("app.current_tenant_id", "1", {"tenant": 1}, {}, True),
        ("app.user_id", "1", {"tenant": 1}, {}, False),
        ("app.tenant", "1", {}, {"id": 1}, False),
        ("@tenant", "1", {}, {"user.tenant_id": 1}, True),
        ("app.tenant", "5", {}, {"name": "tenant:5:notes"}, True),
        ("search_path", "acme", {}, {"t": "Acme"}, True),
        ("search_path", "tenant_4", {"org": 4}, {}, True),
        ("search_path", "tenant_4", {}, {"id": 4}, False),
        ("search_path", "tenant_42", {"tenant": 4}, {}, False),
        ("role", "admin", {"tenant": "acme"}, {}, False),
    ],
)
def test_which_keys_account_for_a_setting(setting, value, context, fields, expected):
    assert Key(context, fields.items()).has(setting, value) == expected


@pytest.mark.parametrize(
    ("dialect", "sql", "expected"),
    [
        ("postgresql", 'SET SESSION search_path TO "A b", public', [("search_path", ("a b", "public"), False)]),
        ("postgresql", "SET LOCAL SESSION AUTHORIZATION bob", [("session_authorization", ("bob",), True)]),
        ("postgresql", "SET SESSION AUTHORIZATION DEFAULT", [("session_authorization", None, False)]),
        ("postgresql", "SET role.x = 1; RESET TIME ZONE", [("role.x", ("1",), False), ("timezone", None, False)]),
        ("postgresql", "SELECT set_config('search_path', '\"a,\", b', 't')", [("search_path", ("a,", "b"), True)]),
        (
            "mysql",
            "SET LOCAL time_zone = '+1:00', @role := 2",
            [("time_zone", ("+1:00",), False), ("@role", ("2",), False)],
        ),
        ("mysql", "SET", []),
        ("postgresql", "SELECT set_config(,,)", [("?", ("?",), False)]),
    ],
)
def test_assignments(dialect, sql, expected):
    assert [(a.name, a.values, a.is_local) for a in assignments(sql, None, dialect, "", frozenset())] == expected


WORDS = """set reset use pragma attach local session role time zone names collate to = := @ . , ; ( ) set_config 'a'
    a 1 %s default"""


@given(st.sampled_from(["set", "set @", "reset", "pragma", "select set_config"]), st.data())
def test_no_text_makes_the_parser_of_assignments_fail(start, data):
    for dialect in ("mysql", "postgresql") * 5:
        sql = " ".join([start, *data.draw(st.lists(st.sampled_from(WORDS.split()), max_size=8))])
        assert all(made.values != () for made in assignments(sql, (), dialect, "format", frozenset("x")))


@on_postgresql
@pytest.mark.parametrize("options", [{}, VARY], ids=["unkeyed", "keyed"])
@pytest.mark.parametrize(
    ("setting", "read"), [("search_path = {}, public", INVOICE), ("app.tenant = {}", NOTES)], ids=["schema", "custom"]
)
def test_an_engine_for_each_tenant(apps, tenants, style, setting, read, options, caplog):
    def engine_of(name):
        if style == "async":
            engine = create_async_engine(tenants.database.async_url).sync_engine
        else:
            engine = sa.create_engine(tenants.database.url)

        @sa.event.listens_for(engine, "connect")
        def set_up(connection, _):
            connection.cursor().execute("SET ROLE member" if read == NOTES else "RESET ROLE")
            connection.cursor().execute("SET " + setting.format(name))
            connection.commit()

        watch(app.cache, engine)
        stack.callback(app.run, engine.dispose)
        return engine

    def request(name, function):
        tenant.set(name)
        with by_tenant[name].connect() as connection:
            return function(connection)

    app = apps(tenants, style, cache=options)
    own, common = reader(app, read), reader(app, "SELECT min(id) FROM product")
    with contextlib.ExitStack() as stack:
        by_tenant = {name: engine_of(name) for name in TENANTS}
        assert [app.run(request, name, own) for name in TENANTS * 3] == [*TENANTS * 3]
        assert (app.loads <= 3, "vary=" in caplog.text) == (bool(options), not options)
        app.loads = 0
        assert [app.run(request, "acme", common) for _ in range(2)] == [1, 1] and app.loads == 1


@on_postgresql
@blocking
def test_an_extensions_setting_is_usual_again_once_it_is_rolled_back(apps, tenants, style):
    tenants.sql("CREATE EXTENSION IF NOT EXISTS pg_trgm")
    app = apps(tenants, style)
    is_similar = reader(app, "SELECT 'kettle' % 'kettles' FROM product LIMIT 1")
    count = reader(app, "SELECT count(*) > 0 FROM product")
    strict = "SET LOCAL pg_trgm.similarity_threshold = 0.9"

    assert [visit(app, None, setup, is_similar) for setup in (strict, "", strict, "")] == [False, True] * 2
    assert app.loads == 3  # only the default's result is stored
    app.engine.dispose()  # a new connection has yet to load the extension, and so has no such setting
    assert visit(app, None, "", count) and visit(app, None, "", count) and app.loads == 4
