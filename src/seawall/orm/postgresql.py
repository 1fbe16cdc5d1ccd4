"""The queries for PostgreSQL's catalog. Those about tables go by its indexes, so other schemas cost them nothing."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from seawall.orm.facts import Details, Facts, Rows
from seawall.orm.link import Link

_OWN = "n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'"
_FIRST_OWN_OID = 16384  # all below it came with the server
_KINDS = "relkind IN ('r','p','v','m','f')"
PG_RELATIONS = f"pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace AND {_OWN} AND c.{_KINDS}"
PG_ROOT = "(SELECT relname::text FROM pg_class WHERE oid = coalesce(pg_partition_root({0}), {0}))"
# A subquery for each of many rows would make the server spend a second on compiling the statement.
_JOIN_ROOT = "JOIN pg_class {0} ON {0}.oid = coalesce(pg_partition_root({1}), {1})"
# OFFSET keeps the server from scanning a whole catalog in place of such a lookup.
_NAMESAKES = f"""SELECT FROM pg_class o WHERE o.relname = c.relname AND o.oid <> c.oid AND o.oid >= {_FIRST_OWN_OID}
    AND o.{_KINDS} AND o.relpersistence <> 't' OFFSET 0"""
# No index of pg_class starts with the schema, but pg_depend has one.
_IN_SCHEMA = f"""(SELECT objid FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass AND refobjid = n.oid
        AND classid = 'pg_class'::regclass OFFSET 0) d,
    LATERAL (SELECT oid, relname FROM pg_class WHERE oid = objid AND {_KINDS} OFFSET 0) c"""
_SCHEMAS = f"""SELECT * FROM (SELECT n.nspname::text,
        CASE WHEN EXISTS (SELECT FROM {_IN_SCHEMA} WHERE EXISTS ({_NAMESAKES}) OFFSET 0) THEN true
            WHEN EXISTS (SELECT FROM {_IN_SCHEMA} OFFSET 0) THEN false END
    FROM unnest((SELECT array_agg(oid) FROM pg_namespace n WHERE {_OWN})) own (id),
        LATERAL (SELECT oid, nspname FROM pg_namespace WHERE oid = id OFFSET 0) n OFFSET 0
) schemas (name, is_tenant) WHERE is_tenant IS NOT NULL"""
_NAMES = f"""SELECT array_agg(n.nspname::text ORDER BY n.nspname), c.relname::text, r.relname::text
    FROM {PG_RELATIONS} LEFT JOIN pg_class r ON c.relispartition AND r.oid = pg_partition_root(c.oid)
    GROUP BY 2, 3 ORDER BY 2, 3"""
_HOMES = f"""SELECT name, home FROM json_array_elements_text({{}}::text::json) name,
    LATERAL (SELECT n.nspname::text FROM {PG_RELATIONS} WHERE c.relname = name::name LIMIT 2) found (home)"""

# A body that follows RETURN or BEGIN ATOMIC is kept only as a parse tree. This gives words for what it does.
_PARSED_BODY = """(SELECT concat_ws(' ', 'select', CASE WHEN tree ~ ':relid ' THEN 'from' END,
        CASE WHEN tree ~ ':commandType [2-9]' THEN 'insert' END,
        CASE WHEN tree ~ ':hasForUpdate true' THEN 'for update' END,
        (SELECT string_agg(CASE m[1] WHEN 'relid' THEN m[2]::oid::regclass::text
            ELSE m[2]::oid::regproc || '()' END, ' ')
            FROM regexp_matches(tree, ':(funcid|opfuncid|aggfnoid|relid) ([0-9]+)', 'g') m))
    FROM (SELECT to_jsonb(p) ->> 'prosqlbody') body (tree))"""
# A function that is not volatile cannot write by itself, but it may read, and call one that writes. An aggregate
# or an operator stands for a call of its functions.
_ROUTINES = f"""SELECT p.proname::text,
        CASE WHEN l.lanname IN ('sql', 'plpgsql') THEN coalesce(nullif(p.prosrc, ''), {_PARSED_BODY}) END,
        p.provolatile = 'v',
        p.pronargs - p.pronargdefaults <= 1 AND EXISTS (SELECT FROM pg_type WHERE oid = p.proargtypes[0]
            AND typtype IN ('c', 'd', 'p'))
    FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace JOIN pg_language l ON l.oid = p.prolang
    WHERE p.oid >= {_FIRST_OWN_OID} AND {_OWN} AND l.lanname NOT IN ('c', 'internal')
        AND p.prorettype <> 'trigger'::regtype
    UNION SELECT p.proname::text, f.proname || '()', false, false
    FROM pg_aggregate a JOIN pg_proc p ON p.oid = a.aggfnoid JOIN pg_proc f ON f.oid IN (a.aggtransfn, a.aggfinalfn)
    WHERE p.oid >= {_FIRST_OWN_OID}
    UNION SELECT o.oprname::text, f.proname || '()', false, false
    FROM pg_operator o JOIN pg_proc f ON f.oid = o.oprcode WHERE o.oid >= {_FIRST_OWN_OID}"""
_DEFAULTS = f"""SELECT DISTINCT r.relname::text, p.proname::text FROM pg_attrdef d {_JOIN_ROOT.format("r", "d.adrelid")}
    JOIN pg_depend e ON e.classid = 'pg_attrdef'::regclass AND e.objid = d.oid
    JOIN pg_proc p ON e.refclassid = 'pg_proc'::regclass AND p.oid = e.refobjid"""
_OWN_TRIGGERS = """SELECT t.tgname::text FROM pg_proc p,
    LATERAL (SELECT objid FROM pg_depend WHERE refclassid = 'pg_proc'::regclass AND refobjid = p.oid
        AND classid = 'pg_trigger'::regclass OFFSET 0) d,
    LATERAL (SELECT tgname FROM pg_trigger WHERE oid = objid OFFSET 0) t
    WHERE p.proname = 'seawall_outbox_rows' AND t.tgname ~ '_a$' LIMIT 1"""
_OPAQUE = f"""SELECT DISTINCT c.relname::text FROM (SELECT ev_class FROM pg_rewrite WHERE oid >= {_FIRST_OWN_OID}
        UNION SELECT inhparent FROM pg_inherits UNION SELECT ftrelid FROM pg_foreign_table) found (id)
    JOIN pg_class c ON c.oid = id AND c.relkind IN ('r', 'v', 'm', 'f') AND c.relpersistence <> 't'"""

# Asking for the text of a view or a policy would lock its tables, and so wait for any migration. What they use is
# in pg_depend, except for the server's own functions, and those are in the stored parse tree.
_TREES = f"""(SELECT 'pg_rewrite'::regclass, r.oid, ev_class, ev_action::text FROM pg_rewrite r
        JOIN pg_class v ON v.oid = ev_class AND v.relkind <> 'm' WHERE r.oid >= {_FIRST_OWN_OID}
    UNION ALL SELECT 'pg_policy'::regclass, oid, polrelid, polqual::text FROM pg_policy
) code (class, id, owner, tree) JOIN pg_class c ON c.oid = owner"""
_USES = f"""SELECT c.relname::text, coalesce(p.proname || '()', r.relname::text) FROM {_TREES}
    JOIN pg_depend d ON d.classid = class AND d.objid = id AND d.refobjid <> owner
    LEFT JOIN pg_proc p ON d.refclassid = 'pg_proc'::regclass AND p.oid = d.refobjid
    LEFT JOIN pg_class r ON d.refclassid = 'pg_class'::regclass AND r.oid = d.refobjid
    WHERE coalesce(p.oid, r.oid) IS NOT NULL
UNION SELECT c.relname::text, 'from' FROM {_TREES} WHERE class = 'pg_policy'::regclass AND strpos(tree, ':relid ') > 0
UNION SELECT c.relname::text, 'for update' FROM {_TREES} WHERE strpos(tree, ':hasForUpdate true') > 0"""
_CONSTANT = r":constvalue [0-9]+ . ([-0-9 ]+) ]"
_SETTINGS_SEEN = f"""SELECT DISTINCT c.relname::text, ARRAY(SELECT m[1]
        FROM regexp_matches(tree, '{_CONSTANT}', 'g') m)
    FROM {_TREES} WHERE strpos(tree, ':funcid ' || 'current_setting(text)'::regprocedure::oid || ' ') > 0
        OR strpos(tree, ':funcid ' || 'current_setting(text, bool)'::regprocedure::oid || ' ') > 0"""
_POLICIES = f"""SELECT c.relname::text, c.oid::bigint, a.attname::text, tree FROM pg_class c,
    (SELECT polrelid, string_agg(polqual::text, ' ') FROM pg_policy
        WHERE polpermissive AND polcmd IN ('r', '*') GROUP BY 1) policies (id, tree), pg_attribute a
    WHERE c.oid = id AND c.relrowsecurity AND a.attrelid = c.oid
        AND a.attnum = substring(tree FROM ':varattno ([0-9]+)')::int
        AND length(tree) < 4000 AND NOT EXISTS ({_NAMESAKES})"""

_OF_SCHEMA = f"SELECT c.oid FROM pg_namespace n, LATERAL {_IN_SCHEMA} WHERE n.nspname = {{}}::text::name"
_OF_NAME = f"SELECT c.oid FROM {PG_RELATIONS} WHERE lower(c.relname) = lower({{}}::text)"
# The server's own function for this would lock each partition.
_WITH_PARTITIONS = """WITH RECURSIVE tree (id, is_chosen) AS (SELECT oid, true FROM ({}) chosen
    UNION SELECT inhrelid, false FROM tree, LATERAL (SELECT inhrelid FROM pg_inherits
        WHERE inhparent = id AND pg_partition_root(inhrelid) IS NOT NULL OFFSET 0) children)
SELECT id::text, bool_or(is_chosen) FROM tree GROUP BY 1"""
# The subquery hides how many there are, or the server would compile the statement or scan whole catalogs.
_EACH = "unnest((SELECT '{oids}'::oid[])) each (id), LATERAL (SELECT * FROM pg_class WHERE oid = id OFFSET 0) c"
_ROOT = "LATERAL (SELECT * FROM pg_class WHERE oid = coalesce(pg_partition_root({0}), {0}) OFFSET 0)"
# Rows are shared along inheritance. Partitions go by their root.
_TABLES = f"""SELECT c.relname::text,
        c.relkind NOT IN ('r', 'p') OR c.relhasrules OR c.relispartition OR c.relkind = 'r'
            AND (EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid OFFSET 0)
                OR EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid OFFSET 0)),
        true, EXISTS ({_NAMESAKES}), c.relkind = 'p', EXISTS (SELECT FROM pg_depend
            WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e' OFFSET 0)
    FROM {_EACH}"""
_COLUMNS = f"""SELECT c.relname::text, a.attname::text,
        CASE WHEN a.atttypid IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype) THEN 'integer'
            WHEN a.atttypid IN ('varchar'::regtype, 'bpchar'::regtype) THEN 'string'
            WHEN a.atttypid = 'text'::regtype THEN 'prose' WHEN a.atttypid = 'bool'::regtype THEN 'flag'
            WHEN a.atttypid = 'uuid'::regtype THEN 'uuid' WHEN a.atttypid = 'date'::regtype THEN 'date'
            WHEN y.typtype = 'e' THEN 'enum' WHEN y.typname = 'citext' THEN 'string' ELSE '' END,
        is_exact AND a.attgenerated = '' AND y.typname <> 'citext', a.atthasdef OR a.attidentity <> '', false,
        is_exact AND y.typname = 'citext', a.attgenerated <> '', y.typname::text
    FROM {_EACH},
        LATERAL (SELECT * FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped OFFSET 0) a,
        LATERAL (SELECT typtype, typname FROM pg_type WHERE oid = a.atttypid OFFSET 0) y,
        LATERAL (SELECT coalesce((SELECT collisdeterministic FROM pg_collation WHERE oid = a.attcollation), true))
            o (is_exact)
    WHERE NOT c.relispartition"""
_INDEXES = f"""SELECT c.relname::text,
        (SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum = number), is_unique, is_primary
    FROM {_EACH}, LATERAL (
        SELECT unnest(indkey), indisunique AND indisvalid AND indnatts = 1 AND indpred IS NULL
                AND (SELECT opcdefault FROM pg_opclass WHERE oid = indclass[0]), indisprimary
            FROM pg_index WHERE indrelid = c.oid
        UNION SELECT unnest(conkey), false, false FROM pg_constraint WHERE conrelid = c.oid AND contype = 'f'
    ) k (number, is_unique, is_primary) WHERE number > 0 AND NOT c.relispartition"""
_GRANTED = f"""SELECT r.relname::text FROM {_EACH}, {_ROOT.format("c.oid")} r
    WHERE EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attacl IS NOT NULL OFFSET 0)"""
# Only the foreign keys that change rows. `_INDEXES` has the columns of all.
_REFERENCES = f"""SELECT DISTINCT child.relname::text, '', parent.relname::text, a.name, a.name = '', a.name <> '',
        k.connamespace <> parent.relnamespace OR child.relnamespace <> parent.relnamespace
    FROM {_EACH}, LATERAL (SELECT DISTINCT objid FROM pg_depend WHERE refclassid = 'pg_class'::regclass
            AND refobjid = c.oid AND classid = 'pg_constraint'::regclass OFFSET 0) d,
        LATERAL (SELECT * FROM pg_constraint WHERE oid = objid AND contype = 'f' AND confrelid = c.oid OFFSET 0) k,
        LATERAL (SELECT '' WHERE k.confdeltype NOT IN ('a', 'r') UNION ALL SELECT attname::text FROM pg_attribute
            WHERE k.confupdtype NOT IN ('a', 'r') AND attrelid = c.oid AND attnum = ANY (k.confkey)) a (name),
        {_ROOT.format("k.conrelid")} child, {_ROOT.format("c.oid")} parent"""
# The server's own trigger functions change the new row, and no other table.
_TRIGGERS = f"""SELECT DISTINCT r.relname::text, CASE WHEN l.lanname = 'plpgsql' THEN p.prosrc
        WHEN l.lanname = 'internal' OR p.proname = 'moddatetime' THEN '' END, t.tgname::text
    FROM {_EACH}, LATERAL (SELECT * FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal OFFSET 0) t,
        LATERAL (SELECT * FROM pg_proc WHERE oid = t.tgfoid OFFSET 0) p
        JOIN pg_language l ON l.oid = p.prolang, {_ROOT.format("c.oid")} r"""
# What a view or a rule uses, the children of a table, the root of a partition, and anything for a foreign table.
_PASSES_ON = f"""SELECT DISTINCT c.relname::text, target FROM {_EACH}, LATERAL (
    SELECT r.relname::text FROM pg_rewrite w
        JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = w.oid AND d.refobjid <> c.oid
        JOIN pg_class r ON d.refclassid = 'pg_class'::regclass AND r.oid = d.refobjid AND r.relkind <> 'S'
        WHERE w.ev_class = c.oid AND c.relkind <> 'm'
    UNION ALL SELECT r.relname::text FROM pg_inherits JOIN pg_class r ON r.oid = inhrelid AND r.relpersistence <> 't'
        WHERE inhparent = c.oid AND c.relkind = 'r'
    UNION ALL SELECT {PG_ROOT.format("c.oid")} WHERE c.relispartition AND c.relkind IN ('r', 'p')
    UNION ALL SELECT '' WHERE c.relkind = 'f') targets (target)"""
# One with a default, a rule or a policy of its own does not behave as its root does.
_PARTITIONS = f"""SELECT c.relname::text, r.relname::text,
        coalesce((SELECT nspname::text FROM pg_namespace WHERE oid = r.relnamespace AND oid <> c.relnamespace), '')
    FROM {_EACH}, {_ROOT.format("c.oid")} r
    WHERE c.relispartition AND c.relkind IN ('r', 'p') AND NOT (c.relhasrules OR c.relrowsecurity OR r.relrowsecurity)
        AND NOT EXISTS (SELECT FROM pg_attribute a JOIN pg_attribute b USING (attname)
            WHERE a.attrelid = c.oid AND b.attrelid = r.oid
                AND (a.atthasdef, a.attgenerated) <> (b.atthasdef, b.attgenerated) OFFSET 0)"""


def read(link: Link, *, with_names: bool) -> Facts:
    """Where there are several schemas, the tables are left out, and their names too unless these are asked for."""
    schemas = link.query(_SCHEMAS)
    details = None if len(schemas) > 1 else read_schema(link, schemas[0][0] if schemas else "")
    facts = Facts("postgresql", link.query("SELECT current_database()::text")[0][0], schemas, details)
    if with_names or details is not None:
        facts.names = link.query(_NAMES)
    facts.routines, facts.defaults, facts.opaque = map(link.query, (_ROUTINES, _DEFAULTS, _OPAQUE))
    facts.views = [*link.query(_USES), *((name, _setting_calls(found)) for name, found in link.query(_SETTINGS_SEEN))]
    facts.policed = link.query("SELECT DISTINCT relname::text FROM pg_class WHERE relrowsecurity")
    facts.policies = [(*row, _setting_names(re.findall(_CONSTANT, row[3]))) for row in link.query(_POLICIES)]
    facts.extensions = link.query("SELECT extname::text FROM pg_extension")
    facts.own_triggers = link.query(_OWN_TRIGGERS) if details is None else ()
    return facts


def read_schema(link: Link, home: str) -> Details:
    return _details(link, _OF_SCHEMA, home, with_columns=True)


def read_namesakes(link: Link, name: str) -> Details:
    """The tables of this name in any case and any schema, without their columns."""
    return _details(link, _OF_NAME, name, with_columns=False)


def homes_of(link: Link, names: Iterable[str]) -> Rows:
    """Each name with a schema that has a table spelt so. Two rows stand for any number more."""
    return link.query(_HOMES.format(link.mark(1)), [json.dumps(sorted(names), ensure_ascii=False)])


def _details(link: Link, choice: str, value: str, *, with_columns: bool) -> Details:
    found = link.query(_WITH_PARTITIONS.format(choice.format(link.mark(1))), [value])
    chosen, with_partitions = [oid for oid, is_chosen in found if is_chosen], [oid for oid, _ in found]

    def query(sql: str, oids: list[str]) -> Rows:
        return link.query(sql.replace("{oids}", "{" + ",".join(oids) + "}")) if oids else ()

    details = Details(query(_TABLES, chosen))
    details.references, details.triggers = query(_REFERENCES, with_partitions), query(_TRIGGERS, with_partitions)
    if any(is_opaque for _, is_opaque, *_ in details.tables):
        details.passes_on, details.partitions = query(_PASSES_ON, chosen), query(_PARTITIONS, chosen)
    if with_columns:
        details.columns, details.indexes = query(_COLUMNS, chosen), query(_INDEXES, chosen)
        details.granted_by_column = query(_GRANTED, with_partitions)
    return details


def _setting_names(constants: list[str]) -> list[str]:
    """A parse tree gives each constant as its bytes, and a text starts with four that hold its length."""
    texts = (bytes(int(byte) % 256 for byte in constant.split()[4:]).decode("latin-1") for constant in constants)
    return [text for text in texts if re.fullmatch(r"[\w$]+(\.[\w$]+)+", text)]


def _setting_calls(constants: list[str]) -> str:
    return " ".join(f"current_setting('{name}')" for name in _setting_names(constants)) or "current_setting()"
