"""A contest through a server on loopback."""

import json
from pathlib import Path

from kernelcup.results.store import Store
from serving import (
    CONTEST,
    HIDDEN_ROWS,
    OVERFITTED,
    RIGHT,
    STORE,
    WRONG,
    Visitor,
    hours_from_now,
    invite,
    laptop,
    server_process,
    server_thread,
    stored_run,
    teams,
    write_contest,
)
from support import PLAIN, cli, cli_json, sleeper, write


def test_a_contest_from_invitation_to_published_final():
    ada, bo = (invitation["token"] for invitation in cli_json("invite", "ada", "bo")["invited"])
    write("slow.py", sleeper(0.03)), write("wrong.py", WRONG), write("overfitted.py", OVERFITTED)
    beside = [str(Path(name).absolute()) for name in ("wrong.py", CONTEST, STORE, f"{STORE}-wal")]
    write("curious.py", f"import os\nprint([os.path.getsize(path) for path in {beside}])")
    contest = write_contest(deadline=hours_from_now(1))
    with server_process(contest, KERNELCUP_READABLE=str(Path.cwd())) as (process, url):
        announced = "".join(process.stdout.readline() for _ in range(3))
        assert "The deadline is at" in announced and f"Entries can read {Path.cwd()}" in announced
        send = ("--server", url, "--task", "blend", "--sub")
        assert "Another server" in cli("serve", CONTEST, "--port", 0, expect=2).stderr
        laptop("starter", "blend", "--server", url)
        assert "$KERNELCUP_TOKEN" in laptop(*send, "submission.py", expect=2).stderr
        assert "ada holds rank 1 of 1" in laptop(*send, "slow.py", "--author", "bo", token=ada).stdout
        rejected = json.loads(laptop(*send, "wrong.py", "--json", "-", token=bo, expect=1).stdout)
        assert (rejected["verdict"], rejected["author"]) == ("wrong_answer", "bo")
        assert "our secret" in laptop("show", rejected["id"][:8], "--server", url, token=bo).stdout
        assert f"[{len(WRONG)}, 0, 0, 0]" in laptop(*send, "curious.py", token=bo, expect=1).stdout
        fast = json.loads(laptop(*send, "overfitted.py", "--json", "-", token=bo).stdout)
        assert "overfitted.py" in laptop("--server", url, "history", token=bo).stdout
        assert "another team's" in laptop("show", fast["id"], "--server", url, token=ada, expect=2).stderr
        assert "needs" in laptop("--task", "trimul", "--sub", "slow.py", expect=2).stderr

    with server_process(write_contest(deadline=hours_from_now(0))) as (process, url), Visitor(url, bo) as own:
        late = laptop("--server", url, "--task", "blend", "--sub", "slow.py", token=ada, expect=2)
        assert "the deadline was" in late.stderr
        assert "ref_kernel" in laptop("show", fast["id"], "--server", url).stdout
        preview = cli("finals", CONTEST, "--device", "cpu").stdout
        assert (
            "up from 2" in preview and f"rows={HIDDEN_ROWS}" in preview and "Nothing was published" in preview
        )

        def everything():
            runs = [f"/runs/{run['id']}" for run in own.read("/api/runs")["runs"]]
            paths = ["/api/tasks", "/api/boards?all=1", "/leaderboards", *(f"/api{path}" for path in runs)]
            own.sign_in(bo)
            return "".join(own.get(path).raise_for_status().text for path in [*paths, *runs, "/tasks/blend"])

        hidden = (f"rows={HIDDEN_ROWS}", f'"rows":{HIDDEN_ROWS}')
        assert teams(own) == ["bo", "ada"] and not any(words in everything() for words in hidden)
        cli("finals", CONTEST, "--device", "cpu", "--publish")
        assert all(words in everything() for words in hidden)
        final = json.loads(laptop("standings", "--server", url, "--json", "-").stdout)["rows"]
        assert [(row["rank"], row["team"], row["points"]) for row in final] == [(1, "ada", 1), (2, "bo", 0)]
        assert "final's results" in laptop("leaderboard", "--server", url).stdout
        assert {"rows": HIDDEN_ROWS} in own.read("/api/tasks/blend")["tests"]
    assert process.returncode == 0 and not Path(f"{STORE}-wal").exists()


def test_each_route_without_a_token_and_with_another_teams(cpu):
    ada, bo = invite("ada", "bo")
    with server_thread(cpu, deadline=hours_from_now(1)) as url, Visitor(url, ada) as owner:
        ranked = owner.verdict(owner.order(f"{RIGHT}\nprint('our secret')").json()["number"])["run"]
        owner.verdict(owner.order(WRONG).json()["number"])
        # Without a token, and with another team's.
        expected = {
            "GET /health": (200, 200),
            "GET /api/contest": (200, 200),
            "GET /api/tasks": (200, 200),
            "GET /api/tasks/{name}": (200, 200),
            "GET /api/boards": (200, 200),
            "GET /api/standings": (200, 200),
            "POST /api/submissions": (401, 400),
            "GET /api/submissions": (401, 200),
            "GET /api/submissions/{number}": (401, 403),
            "GET /api/runs": (401, 200),
            "GET /api/runs/{run}": (401, 403),
            "POST /api/runs/{run}/{change}": (401, 403),
            "GET /api/queue": (401, 403),
            "GET /auth/init": (400, 400),
            "GET /leaderboards": (200, 200),
            "GET /gpus/{board}": (200, 200),
            "POST /submission/{board}/{gpu}/{mode}": (400, 400),
            "GET /user/submissions": (400, 200),
            "GET /user/submissions/{number}": (400, 403),
            "DELETE /user/submissions/{number}": (400, 403),
            "POST /{board}/{gpu}/{mode}": (400, 400),
        }
        paths = owner.read("/openapi.json")["paths"]
        assert set(expected) == {f"{method.upper()} {path}" for path in paths for method in paths[path]}
        expected |= {
            "POST /api/runs/{run}/choose": (401, 403),
            "POST /api/runs/{run}/reinstate": (401, 403),
            "GET /": (200, 200),
            "GET /docs": (200, 200),
            "GET /assets/site.js": (200, 200),
            "GET /tasks/{name}": (200, 200),
            "GET /starters/{name}": (200, 200),
            "GET /sign-in": (200, 200),
            "POST /sign-in": (401, 401),
            "POST /sign-out": (401, 403),
            "GET /submissions": (401, 200),
            "POST /submissions": (401, 403),
            "GET /submissions/{number}": (401, 403),
            "GET /runs/{run}": (401, 403),
            "POST /runs/{run}?action=withdraw": (401, 403),
            "GET /organiser": (401, 403),
            "GET /api/runs?author=ada": (401, 403),
            "GET /api/submissions/{number}0000000000000000000000": (401, 404),
        }
        names = {"name": "blend", "board": "blend", "gpu": "H100", "mode": "test", "number": 1, "run": ranked}
        for column, token in enumerate([None, bo]):
            with Visitor(url, token) as visitor:
                if token:
                    visitor.sign_in(token)
                for route, codes in expected.items():
                    method, path = route.format(change="withdraw", **names).split()
                    answer = visitor.request(method, path, json={"reason": "spite"})
                    assert answer.status_code == codes[column], route
                    assert "our secret" not in answer.text and "In test 1" not in answer.text
        assert teams(owner) == ["ada"]
        assert (owner.head("/health").status_code, owner.head("/health").content) == (200, b"")


def test_nothing_is_offered_before_the_start_except_to_an_organiser(cpu):
    (ada,), (olga,) = invite("ada"), invite("olga", organiser=True)
    with server_thread(cpu, judging=False, start=hours_from_now(1)) as url, Visitor(url, ada) as entrant:
        assert "has not started" in entrant.order(RIGHT).json()["detail"]
        for path in ("/", "/api/tasks", "/leaderboards", "/api/standings", "/tasks/blen", "/api/boards"):
            assert "blend" not in entrant.get(path).text
        with Visitor(url, olga) as organiser:
            assert organiser.order(RIGHT).is_success and organiser.read("/api/queue")[0]["team"] == "olga"
            organiser.sign_in(olga)
            assert (
                "/tasks/blend" in organiser.get("/organiser").text and "blend" not in organiser.get("/").text
            )


def test_frozen_boards_stand_still_until_the_deadline(cpu):
    ada, _ = invite("ada", "bo")
    old, _, new = stored_run(200, "ada", -3), stored_run(300, "bo", -3), stored_run(77, "bo", -1)
    times = {"freeze": hours_from_now(-2), "deadline": hours_from_now(1)}
    with server_thread(cpu, **times) as url, Visitor(url, ada) as entrant:
        paths = ("/api/boards", "/api/boards?all=1", "/api/standings", "/tasks/blend", "/")
        assert teams(entrant) == ["ada", "bo"]
        assert not any(word in entrant.get(path).text for path in paths for word in (new.id[:8], "77.00 µs"))
        assert entrant.post(f"/api/runs/{old.id}/withdraw", json={"reason": "x"}).status_code == 403
        before = entrant.read("/api/boards")
        assert "frozen" in laptop("--server", url, "--task", "blend", "--sub", PLAIN, token=ada).stdout
        assert entrant.read("/api/boards") == before
    with (
        server_thread(cpu, judging=False, **times | {"deadline": hours_from_now(0)}) as url,
        Visitor(url) as anyone,
    ):
        assert new.id in anyone.get("/api/boards").text and anyone.get(f"/runs/{new.id}").is_success


def test_limits_count_a_whole_team_and_what_it_has_deleted(cpu):
    ada, bo = invite("ada", "bo", team="Red")
    limits = {"ranked_per_hour": 2, "other_per_hour": 9, "queued": 3}
    with (
        server_thread(cpu, judging=False, limits=limits) as url,
        Visitor(url, ada) as one,
        Visitor(url, bo) as other,
    ):
        assert one.order(RIGHT).is_success and other.order(RIGHT).is_success
        assert other.delete("/user/submissions/1").json() == {"status": "ok"}
        refused = one.order(RIGHT)
        assert refused.status_code == 429 and "allowed in 60 min" in refused.text
        assert one.order(RIGHT, "test").is_success and "3 queued" in one.order(RIGHT, "test").text
        stored_run(10, "Red")
        assert "queue still holds 3" in cli("finals", CONTEST, "--publish", expect=2).stderr

        cli("revoke", "ada")
        assert one.order(RIGHT).status_code == 401
        cli("ban", "Red", "--reason", "rude")
        assert "banned: rude" in other.order(RIGHT).text
        assert "banned: rude" in other.get("/api/submissions/2").text


def test_teams_take_turns(cpu):
    ada, bo, cy = invite("ada", "bo", "cy")
    with server_thread(cpu, judging=False) as url:
        for token in [ada] * 4 + [bo, bo, cy]:
            with Visitor(url, token) as visitor:
                visitor.order("", "test").raise_for_status()
    with server_thread(cpu) as url, Visitor(url, ada) as visitor:
        visitor.verdict(4)
    with Store(STORE) as store:
        assert [run.author for run in reversed(store.history())] == [
            "ada",
            "bo",
            "cy",
            "ada",
            "bo",
            "ada",
            "ada",
        ]
