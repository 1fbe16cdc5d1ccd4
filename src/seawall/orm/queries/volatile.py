"""The statements whose results can change although no row has, or which do more than read.

A function counts as volatile unless it is known not to be. PostgreSQL's catalog says so of each. For MySQL and SQLite
there is the list below.
"""

from __future__ import annotations

from seawall.orm.effects import ANY_SETTING
from seawall.orm.link import Link
from seawall.orm.queries import reasons
from seawall.orm.queries.parameters import CLOCK_TEXT
from seawall.orm.queries.reasons import Reason
from seawall.orm.reads import Read
from seawall.orm.schema import ANY_WRITE
from seawall.orm.schema_cache import Layout
from seawall.orm.tokens import Token, Tokens, Unclear, split, tokenize


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CLOCK_WORDS = _words(
    "current_date current_time current_timestamp localtime localtimestamp sysdate utc_date utc_time utc_timestamp"
)
_CLOCK_FUNCTIONS = _words("now curdate curtime clock_timestamp statement_timestamp transaction_timestamp timeofday")
# With fewer arguments than this, each takes the present time for the one that is missing.
_FEWEST_ARGUMENTS = {
    **dict.fromkeys(["date", "time", "datetime", "julianday", "unixepoch", "unix_timestamp"], 1),
    **dict.fromkeys(["age", "strftime"], 2),
}
_VOLATILE_WORDS = _words("into tablesample sql_calc_found_rows sql_no_cache system_time")
# The server changes these in a row whose columns keep their values.
_VOLATILE_NAMES = _words("ctid xmin xmax cmin cmax nextval currval")
_KEYWORDS = _words(
    """against all and any array as between by case cast char decimal distinct div else escape except exists filter from
    glob group having in index interval intersect is join key lateral like limit match materialized mod not numeric
    offset on or over regexp rlike row select some then union using values varchar when where xor"""
)
# Their results follow from their arguments and from settings that are part of the key.
_STEADY = _words(
    """abs acos asin atan atan2 ceil ceiling cos cot degrees exp floor greatest least ln log log10 log2 pi pow power
    radians round sign sin sqrt tan trunc truncate
    avg bit_and bit_count bit_or bit_xor count group_concat max min std stddev stddev_pop stddev_samp string_agg sum
    total var_pop var_samp variance
    cume_dist dense_rank first_value lag last_value lead nth_value ntile percent_rank rank row_number
    coalesce convert if ifnull iif isnull nullif typeof
    array_to_string ascii binary char_length character_length chr concat concat_ws convert_from convert_to crc32 elt
    field find_in_set format hex instr lcase left length locate lower lpad ltrim md5 octet_length ord position printf
    quote quote_literal regexp_instr regexp_like regexp_replace regexp_substr repeat replace reverse right rpad rtrim
    sha1 sha2 sha224 sha256 sha384 sha512 soundex strcmp substr substring substring_index trim ucase unaccent unhex
    unicode upper
    adddate addtime age convert_tz date date_add date_format date_part date_sub date_trunc datediff datetime day dayname
    dayofmonth dayofweek dayofyear extract from_unixtime hour julianday last_day make_timestamptz makedate maketime
    microsecond minute month monthname overlaps quarter sec_to_time second strftime subdate subtime time time_format
    time_to_sec timediff timestamp timestampadd timestampdiff timestamptz timezone to_char to_date to_days to_number
    to_timestamp unix_timestamp unixepoch week weekday weekofyear year yearweek
    array_to_json generate_series json jsonb row_to_json to_json to_jsonb
    phraseto_tsquery plainto_tsquery to_tsquery to_tsvector ts_headline websearch_to_tsquery"""
)
_STEADY_FAMILIES = ("json_", "jsonb_", "st_", "django_")  # the last are the functions that Django adds to SQLite

_NOT_IMMUTABLE = """SELECT p.proname::text, bool_or(p.oid >= 16384 AND l.lanname NOT IN ('c', 'internal'))
    FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang WHERE p.provolatile <> 'i' GROUP BY 1"""
# It locks the table for a moment, in the way that the query itself is about to.
_POLICIES = """SELECT pg_get_expr(polqual, polrelid) FROM pg_policy JOIN pg_class c ON c.oid = polrelid
    WHERE polqual IS NOT NULL AND c.relname::text = {}"""


class Screen:
    """Judges statements by one reading of the catalog. It may run a query of its own for that."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.schema = layout.schema
        self._not_immutable: dict[str, bool] | None = None  # on PostgreSQL, each with whether it is the user's own
        self._policies: dict[str, Reason | None] = {}

    def reason_against(self, sql: str, style: str, link: Link, layout: Layout) -> Reason | None:
        """`layout` is ours, or its variant for this statement."""
        effects, plan = layout.effects_of(sql)[0], layout.get(sql, style)
        if effects.locks or effects.changes_session_locks():
            return reasons.LOCK
        if type(plan) is not Read or ANY_WRITE in plan.fixed:
            return reasons.UNCLEAR
        if layout.excluded and (name := layout.excluded.read_by(sql, plan)):
            return Reason("excluded", f"The query reads the table {name!r}, which is excluded.")
        # The settings that policies read are part of the key.
        if effects.sets or ANY_SETTING in effects.sees or not effects.sees <= layout.schema.code.sees:
            return reasons.SETTING
        if not plan.tables:
            return reasons.NO_TABLE
        if link.dialect == "postgresql" and self._not_immutable is None:
            self._not_immutable = {name.lower(): is_own for name, is_own in link.query(_NOT_IMMUTABLE)}
        for table, _ in plan.tables:
            if table.policed and (reason := self._in_policies(table.written, link)):
                return reason
        return self._in_text(sql, link.dialect, style)

    def _in_policies(self, table: str, link: Link) -> Reason | None:
        if table not in self._policies:
            texts = [text for (text,) in link.query(_POLICIES.format(link.mark(1)), [table])]
            self._policies[table] = self._in_text(" AND ".join(texts), link.dialect, "")
        return self._policies[table]

    def _in_text(self, sql: str, dialect: str, style: str) -> Reason | None:
        try:
            return self._in_tokens(sql, tokenize(sql, dialect, style), dialect)
        except Unclear:
            return reasons.UNCLEAR

    def _in_tokens(self, sql: str, tokens: Tokens, dialect: str) -> Reason | None:
        for index, (token, after) in enumerate(zip(tokens, [*tokens[1:], Token(0, 0)], strict=False)):
            name, word = token.name, token.word
            if word in _CLOCK_WORDS or (not name and not word and _is_clock_text(sql[token.start : token.end])):
                return reasons.CLOCK
            if word == "@" and dialect == "mysql":
                return reasons.SETTING
            if word in _VOLATILE_WORDS or name in _VOLATILE_NAMES or (word, after.word) == ("value", "for"):
                return reasons.volatile(name)
            if name and after.word == "(" and not _names_columns(tokens, index, dialect):
                count = len(split(after.inside)) if after.inside else 0
                if name in _CLOCK_FUNCTIONS or count < _FEWEST_ARGUMENTS.get(name, 0):
                    return reasons.CLOCK
                if not self._is_steady(name):
                    return reasons.volatile(name)
            elif word == "." and self._not_immutable and self._not_immutable.get(after.name):
                return reasons.volatile(after.name)  # PostgreSQL lets `row.function` stand for a call
            if token.inside and (reason := self._in_tokens(sql, token.inside, dialect)):
                return reason
        return None

    def _is_steady(self, function: str) -> bool:
        is_listed = function in _STEADY or function in _KEYWORDS or function.startswith(_STEADY_FAMILIES)
        if self._not_immutable is None:
            return is_listed
        if function not in self._not_immutable:
            return True
        return not self._not_immutable[function] and (is_listed or function == "current_setting")


def _names_columns(tokens: Tokens, index: int, dialect: str) -> bool:
    """As in `WITH tree(id) AS (...)`. In PostgreSQL a call can look the same, and its catalog tells them apart."""
    return dialect != "postgresql" and [token.word for token in tokens[index + 2 : index + 4]] == ["as", "("]


def _is_clock_text(constant: str) -> bool:
    return CLOCK_TEXT.match(constant.lstrip("eE")) is not None
