"""The store's tables. A store at version N has had the first N migrations. Released ones never change."""

from kernelcup.results import early_runs


def _immutable(*tables: str, changes: tuple[str, ...] = ("update", "delete")) -> list[str]:
    return [
        f"""CREATE TRIGGER {table}_refuse_{change} BEFORE {change} ON {table}
            BEGIN SELECT RAISE(ABORT, 'stored runs are immutable'); END"""
        for table in tables
        for change in changes
    ]


def _changing(table: str, update: str) -> list[str]:
    return [f"DROP TRIGGER {table}_refuse_update", update, *_immutable(table, changes=("update",))]


def _rebuilt_withdrawals(columns: str) -> list[str]:
    return [
        "ALTER TABLE withdrawals RENAME TO old_withdrawals",
        f"CREATE TABLE withdrawals ({columns})",
        "INSERT INTO withdrawals SELECT * FROM old_withdrawals",
        "DROP TABLE old_withdrawals",
        *_immutable("withdrawals"),
    ]


_RUNS = [
    """CREATE TABLE runs (
        id TEXT PRIMARY KEY, created TEXT NOT NULL, task TEXT NOT NULL, task_version TEXT NOT NULL,
        device TEXT NOT NULL, timing_method TEXT, author TEXT NOT NULL, name TEXT NOT NULL,
        digest TEXT NOT NULL, mode TEXT NOT NULL, verdict TEXT NOT NULL, ranked INTEGER NOT NULL,
        score_us REAL, uncertainty_us REAL, speedup REAL, speed_of_light REAL,
        altered INTEGER NOT NULL)""",
    "CREATE TABLE entries (key TEXT PRIMARY KEY, document TEXT NOT NULL)",
    """CREATE TABLE details (
        id TEXT PRIMARY KEY REFERENCES runs, entry TEXT NOT NULL REFERENCES entries,
        document TEXT NOT NULL)""",
    """CREATE TABLE withdrawals (
        id TEXT PRIMARY KEY REFERENCES runs, reason TEXT NOT NULL, created TEXT NOT NULL)""",
    """CREATE INDEX standings ON runs (
        task, task_version, device, timing_method, author, score_us, created, id, ranked) WHERE ranked""",
    "CREATE INDEX by_digest ON runs (digest)",
    "CREATE INDEX by_date ON runs (created)",
    *_immutable("runs", "entries", "details", "withdrawals"),
]

# Each earlier run becomes a submission of the same id, and its withdrawal that submission's.
_SUBMISSIONS = [
    """CREATE TABLE submissions (
        id TEXT PRIMARY KEY, received TEXT NOT NULL, task TEXT NOT NULL, author TEXT NOT NULL,
        entry TEXT NOT NULL REFERENCES entries, metadata TEXT NOT NULL)""",
    "INSERT INTO submissions SELECT id, created, task, author, entry, '{}' FROM runs JOIN details USING (id)",
    "ALTER TABLE runs ADD COLUMN submission TEXT REFERENCES submissions",
    *_changing("runs", "UPDATE runs SET submission = id"),
    *_rebuilt_withdrawals(
        "submission TEXT PRIMARY KEY REFERENCES submissions, reason TEXT NOT NULL, created TEXT NOT NULL"
    ),
    "DROP INDEX standings",
    """CREATE INDEX standings ON runs (
        task, task_version, device, timing_method, author, score_us, created, id, submission, ranked)
        WHERE ranked""",
    "DROP INDEX by_digest",
    "CREATE INDEX by_source ON runs (digest, task, name)",
    "CREATE INDEX by_submission ON runs (submission)",
    *_immutable("submissions"),
]

# The columns `key` and `team` hold the `name_key` of a name.
_CONTESTS = [
    "ALTER TABLE runs ADD COLUMN author_key TEXT",
    *_changing("runs", "UPDATE runs SET author_key = name_key(author)"),
    *_rebuilt_withdrawals(
        """submission TEXT NOT NULL REFERENCES submissions, reason TEXT NOT NULL, created TEXT NOT NULL,
        PRIMARY KEY (submission, created)"""
    ),
    """CREATE TABLE reinstatements (
        submission TEXT NOT NULL REFERENCES submissions, withdrawn TEXT NOT NULL, created TEXT NOT NULL,
        PRIMARY KEY (submission, withdrawn))""",
    """CREATE VIEW withdrawn AS SELECT * FROM withdrawals WHERE NOT EXISTS (
        SELECT 1 FROM reinstatements
        WHERE submission = withdrawals.submission AND withdrawn = withdrawals.created)""",
    "DROP INDEX standings",
    """CREATE INDEX standings ON runs (
        task, task_version, device, timing_method, author_key, score_us, created, id, submission, ranked)
        WHERE ranked""",
    "CREATE INDEX by_author ON runs (author_key, created)",
    """CREATE TABLE teams (
        key TEXT PRIMARY KEY, name TEXT NOT NULL, is_organiser INTEGER NOT NULL, banned_for TEXT)""",
    "CREATE TABLE members (key TEXT PRIMARY KEY, name TEXT NOT NULL, team TEXT NOT NULL REFERENCES teams)",
    """CREATE TABLE tokens (
        digest TEXT PRIMARY KEY, member TEXT NOT NULL REFERENCES members, revoked TEXT)""",
    """CREATE TABLE tickets (
        number INTEGER PRIMARY KEY, submission TEXT NOT NULL UNIQUE REFERENCES submissions,
        received TEXT NOT NULL, team TEXT NOT NULL REFERENCES teams, member TEXT NOT NULL, task TEXT NOT NULL,
        name TEXT NOT NULL, mode TEXT NOT NULL, choices TEXT NOT NULL, run TEXT REFERENCES runs)""",
    "CREATE INDEX by_team ON tickets (team, received)",
    "CREATE INDEX unjudged ON tickets (number) WHERE run IS NULL",
    """CREATE TABLE picks (
        team TEXT NOT NULL, task TEXT NOT NULL, submission TEXT NOT NULL REFERENCES submissions,
        PRIMARY KEY (team, task))""",
    # A final's runs stay out of `runs` until it is published, so that no listing gives a hidden case away.
    """CREATE TABLE final_drafts (
        task TEXT NOT NULL, task_version TEXT NOT NULL, submission TEXT NOT NULL REFERENCES submissions,
        document TEXT NOT NULL, PRIMARY KEY (task, task_version, submission))""",
    """CREATE TABLE finals (
        number INTEGER PRIMARY KEY, contest TEXT NOT NULL, published TEXT NOT NULL, runs TEXT NOT NULL)""",
    *_immutable("reinstatements", "finals"),
]

_EARLY_RUNS = [
    "ALTER TABLE picks RENAME TO chosen_entries",
    "CREATE TABLE unknown_metadata (submission TEXT PRIMARY KEY REFERENCES submissions)",
    "CREATE TABLE never_rejudged (submission TEXT PRIMARY KEY REFERENCES submissions)",
    *early_runs.MARK_SUBMISSIONS,
    *_changing(
        "details",
        """UPDATE details SET document = migrate_run(document) WHERE id IN (SELECT id FROM runs
        WHERE submission = id OR coalesce(timing_method, '') NOT IN ('replay', 'clock'))""",
    ),
]

_RULES = [
    # The last row holds the rules in force, or JSON's null once the store has no contest any more.
    "CREATE TABLE contests (number INTEGER PRIMARY KEY, rules TEXT NOT NULL, file TEXT)",
    """CREATE TABLE sessions (
        digest TEXT PRIMARY KEY, token TEXT NOT NULL REFERENCES tokens, ends TEXT NOT NULL)""",
    """CREATE TABLE final_runs (
        run TEXT REFERENCES runs, final INTEGER REFERENCES finals, PRIMARY KEY (run, final))""",
    "INSERT INTO final_runs SELECT value, number FROM finals, json_each(runs)",
    """CREATE TRIGGER list_final_runs AFTER INSERT ON finals
        BEGIN INSERT OR IGNORE INTO final_runs SELECT value, new.number FROM json_each(new.runs); END""",
    # A store whose last event was a final takes its contest from that final, until a file gives the times.
    """WITH last AS (SELECT * FROM finals ORDER BY number DESC LIMIT 1), tasks AS (
            SELECT task, task_version AS final_version, (
                SELECT task_version FROM runs AS earlier WHERE earlier.submission = runs.submission AND ranked
                AND id NOT IN (SELECT run FROM final_runs) ORDER BY created DESC) AS version
            FROM runs WHERE id IN (SELECT value FROM last, json_each(last.runs)) GROUP BY task)
        INSERT INTO contests (rules) SELECT json_object(
            'name', contest,
            'versions', json((SELECT json_group_object(task, version) FROM tasks)),
            'final_versions', json((SELECT json_group_object(task, final_version) FROM tasks)))
        FROM last WHERE published > (SELECT max(created) FROM runs)""",
    # Authors who were never invited used to count beside the teams. Those in a final keep their places in it.
    *(
        f"""INSERT OR IGNORE INTO {table} SELECT author_key, author, {rest} FROM runs
        WHERE id IN (SELECT run FROM final_runs)
        AND author_key NOT IN (SELECT key FROM members UNION SELECT team FROM members)
        AND EXISTS (SELECT 1 FROM members JOIN teams ON team = teams.key WHERE NOT is_organiser)"""
        for table, rest in (("teams", "0, NULL"), ("members", "author_key"))
    ),
    # Every name that stands for a team: its own, and its members'.
    """CREATE VIEW names AS SELECT key AS name_key, * FROM teams
        UNION ALL SELECT members.key, teams.* FROM teams CROSS JOIN members ON team = teams.key""",
    "CREATE INDEX members_by_team ON members (team)",
    "CREATE INDEX banned_teams ON teams (key) WHERE banned_for NOTNULL",
    "CREATE INDEX organisers ON teams (key) WHERE is_organiser",
    "ALTER TABLE runs ADD COLUMN received_s REAL",
    *_changing(
        "runs",
        "UPDATE runs SET received_s = (SELECT seconds(received) FROM submissions WHERE id = submission)",
    ),
    "DROP INDEX standings",
    """CREATE INDEX ranked_by_author ON runs (author_key, score_us, received_s,
        task, task_version, device, timing_method, id, submission, created, ranked) WHERE ranked""",
    """CREATE INDEX ranked_by_board ON runs (
        task, task_version, device, timing_method, score_us, received_s, id) WHERE ranked""",
    "DROP INDEX by_submission",
    "CREATE INDEX by_submission ON runs (submission, created)",
    # Rows of these tables change in place, so a counter tells a reader in another process that they did.
    "CREATE TABLE edits (count INTEGER NOT NULL)",
    "INSERT INTO edits VALUES (0)",
    *(
        f"CREATE TRIGGER {table}_{edit} AFTER {edit} ON {table} BEGIN UPDATE edits SET count = count + 1; END"
        for table in ("teams", "members", "chosen_entries", "finals")
        for edit in ("insert", "update", "delete")
    ),
]

# From here on, the document of an entry of several files holds only their keys, under `file_keys`.
_FILES = ["CREATE TABLE files (key TEXT PRIMARY KEY, content TEXT NOT NULL)", *_immutable("files")]

MIGRATIONS = [_RUNS, _SUBMISSIONS, _CONTESTS, _EARLY_RUNS, _RULES, _FILES]
