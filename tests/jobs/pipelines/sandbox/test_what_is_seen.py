"""What a command can reach of a made-up host, under real bubblewrap."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from onceproof.config.settings import Settings
from onceproof.jobs.pipelines.runner import CannotStart
from onceproof.jobs.pipelines.sandbox.own import passwords_in, secrets_under
from onceproof.tasks.cli.sandboxes import sandboxes
from onceproof.tasks.pipelines.from_file import new_registry
from support.hosts import PASSWORD, shell, write
from support.programs import needs
from support.repositories import FIX, git

pytestmark = needs("bwrap")
PYTHON = os.path.realpath(sys.executable)


def seen(*paths):
    """A line that prints those of the files that can be read."""
    return f"for f in {' '.join(map(str, paths))}; do cat $f >/dev/null 2>&1 && echo $f; done; :"


def printed(found):
    assert found.problem is None
    return [line for line in found.output.splitlines() if not line.startswith("[onceproof]")]


def put_on_path(monkeypatch, *folders):
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, folders), os.environ["PATH"]]))


def virtualenv(folder):
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", folder], check=True)
    return next(folder.glob("lib/*/site-packages"))


def test_our_files_the_home_and_other_checkouts_are_out_of_sight(host):
    other = host.todo()
    other.work(FIX)
    files = [
        *("../../../local/env", "~/.ssh/id", host.app / "settings.py", host.repo / "calc.py"),
        *(other.worktree.folder / "calc.py", other.worktree.git.directory / "HEAD"),
        host.workspace.mirror(str(host.repo)) / "HEAD",
    ]
    assert len(printed(host.todo(sandbox=False).work(seen(*files)))) == len(files)
    assert printed(host.todo().work(seen(*files, "calc.py"))) == ["calc.py"]


def test_no_other_process_is_seen_nor_its_environment(host):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"MADE_UP_URL": PASSWORD}) as other:
        look = f"grep -ls 'MADE_UP_[U]RL' /proc/{other.pid}/environ | wc -l"
        assert printed(host.todo(sandbox=False).work(look)) == ["1"]
        assert printed(host.todo().work(look, "cd /proc", "echo [0-9]*")) == ["0", "1 2"]


def test_a_command_writes_only_its_checkout_home_and_tmp_and_has_no_privilege(host):
    places = ". ~ /tmp /var/tmp /dev/shm / /usr /etc"
    lines = (f"for f in {places}; do test -w $f && echo $f; done", "grep CapEff /proc/self/status")
    found = host.todo().work(*lines, "touch ~/mine")
    assert printed(found) == [
        *(".", str(host.home), "/tmp", "/var/tmp", "/dev/shm"),
        "CapEff:\t0000000000000000",
    ]
    assert not (host.home / "mine").exists()


def test_the_verifier_gets_nothing_from_the_workers_home_tmp_cache_or_ignored_files(host):
    todo = host.todo(sandbox={"writable": ["~/.cache/tool"]})
    files = ("~/a", "/tmp/a", "~/.cache/tool/a", "a.log")
    assert printed(todo.work(FIX, f"touch {' '.join(files)}")) == []
    assert (host.home / ".cache/tool/a").exists()
    assert todo.verify(seen(*files), "touch ~/.cache/tool/b") == (None, "")
    assert not (host.home / ".cache/tool/b").exists()


def test_setup_shares_home_and_tmp_with_the_commands_of_its_checkout_alone(host):
    todo = host.todo(setup=[shell("echo >> ~/n", "echo >> /tmp/n")])
    count = "cat ~/n /tmp/n | wc -l"
    assert [printed(todo.work(FIX, count)), printed(todo.work(count))] == [["2"], ["2"]]
    assert [todo.verify(count), todo.verify(count)] == [(None, "2")] * 2


def test_a_link_that_setup_leaves_in_home_does_not_steer_the_next_commands_mounts(host):
    write(host.home / ".config/agent/settings", "mine")
    outside = host.folder / "outside"
    outside.mkdir()
    swap = shell("mv ~/.config ~/old", f"ln -s {outside} ~/.config")
    todo = host.todo(setup=[swap], sandbox={"readable": ["~/.config/agent"]})
    assert todo.verify("cat ~/.config/agent/settings") == (None, "mine")
    assert list(outside.iterdir()) == []


@pytest.mark.parametrize("place", ["home/.venvs/shop", "srv/app/.venv", "srv/app"])
def test_a_virtualenv_works_and_cannot_be_edited_or_added_to(host, monkeypatch, place):
    packages = virtualenv(host.folder / place)
    write(packages / "declared.py", "print('as installed')")
    put_on_path(monkeypatch, host.folder / place / "bin")
    todo = host.todo()
    edits = (
        f"! (echo 'print(1)' > {packages}/{name}.py) 2>/dev/null" for name in ("declared", "extra")
    )
    found = todo.work(
        FIX, *edits, seen(host.app / "settings.py", "~/.ssh/id", "../../../local/env")
    )
    assert printed(found) == []
    assert todo.verify(command=["python", "-m", "declared"]) == (None, "as installed")
    assert "No module named extra" in todo.verify(command=["python", "-m", "extra"])[1]


def test_toolchains_in_the_home_work_without_what_stands_beside_them(host, monkeypatch):
    def program(path, text):
        return write(host.home / path, text, 0o755)

    def link(path, target):
        (host.home / path).parent.mkdir(parents=True, exist_ok=True)
        (host.home / path).symlink_to(target)

    # pyenv's shim, a package of nvm's, Go's layout, and a tool in a virtualenv of its own.
    program(".pyenv/shims/py", "#!/bin/sh\ncat ~/.pyenv/versions/3/name")
    write(host.home / ".pyenv/versions/3/name", "pyenv\n")
    program(".nvm/v22/bin/runtime", '#!/bin/sh\ncat "$(dirname "$(realpath "$1")")/../name"')
    program(".nvm/v22/lib/node_modules/cli/bin/cli.js", "#!/usr/bin/env runtime\n")
    write(host.home / ".nvm/v22/lib/node_modules/cli/name", "nvm\n")
    link(".nvm/v22/bin/cli", "../lib/node_modules/cli/bin/cli.js")
    link(".nvm/current", "v22")
    program("sdk/go/bin/go", "#!/bin/sh\ncat ~/sdk/go/src/name")
    write(host.home / "sdk/go/pkg/tool/compile", "")
    write(host.home / "sdk/go/src/name", "go\n")
    tool = host.home / ".local/share/uv/tools/agent"
    write(virtualenv(tool) / "agent.py", "print('uv')")
    program(".local/bin/by-shebang", f"#!{tool}/bin/python\nimport agent")
    link(".local/bin/by-link", write(tool / "bin/run", f"#!{tool}/bin/python\nimport agent", 0o755))
    program(".cargo/bin/cargo", "#!/bin/sh\necho cargo")
    beside = [write(host.home / f, PASSWORD) for f in (".cargo/credentials", ".local/share/keys")]
    folders = (".pyenv/shims", ".nvm/current/bin", "sdk/go/bin", ".local/bin", ".cargo/bin", "")
    put_on_path(monkeypatch, *(host.home / folder for folder in folders))

    lines = ("py", "cli", "go", "by-shebang", "by-link", "cargo", seen(*beside, "~/.ssh/id"))
    assert host.todo().verify(*lines) == (None, "pyenv\nnvm\ngo\nuv\nuv\ncargo")


def test_a_command_reads_the_files_that_its_words_name_but_not_their_neighbours(host):
    settings = write(host.home / "agent.ini", "")
    script = write(host.app / "agent.sh", seen('"${1#*=}"', '"$2"', host.app / "settings.py"))
    ours = host.app / ".onceproof/local/env"
    found = host.todo().work(command=["sh", str(script), f"--config={settings}", str(ours)])
    assert printed(found) == [str(settings)]


def test_our_files_are_covered_inside_a_toolchain(host, monkeypatch):
    write(host.app.parent / "conda-meta/history", "")
    write(host.app.parent / "bin/tool", "")
    put_on_path(monkeypatch, host.app.parent / "bin")
    history = host.app.parent / "conda-meta/history"
    look = seen(history, host.app / "settings.py", "../../../local/env", "calc.py")
    assert printed(host.todo().work(look)) == [str(history), "calc.py"]


CONNECT = """
import socket, sys
def reaches(family, address):
    with socket.socket(family) as client:
        return client.connect_ex(address) == 0
own = socket.create_server(("127.0.0.2", 0))
print(reaches(socket.AF_INET, own.getsockname()), end=" ")
print(reaches(socket.AF_INET, ("127.0.0.1", int(sys.argv[1]))), end=" ")
print(reaches(socket.AF_UNIX, sys.argv[2]))
"""


def test_only_the_listed_steps_have_the_network_and_none_has_a_servers_socket(host):
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.create_server(f"{folder}/db", family=socket.AF_UNIX),
    ):
        connect = [PYTHON, "-c", CONNECT, str(tcp.getsockname()[1]), f"{folder}/db"]
        sandbox = {"readable": [folder], "network": ["worker", "review"]}
        todo = host.todo(sandbox=sandbox, gates={"review": ["true"], "lint": ["true"]})
        assert host.todo(sandbox=False).verify(command=connect) == (None, "True True True")
        assert printed(todo.work(command=connect)) == ["True True False"]
        assert todo.verify(command=connect, role="review") == (None, "True True False")
        assert todo.verify(command=connect, role="lint") == (None, "True False False")
        assert host.todo().verify(command=connect) == (None, "True False False")


def test_a_gate_reads_its_files_and_gets_its_own_variables(host, monkeypatch):
    monkeypatch.setenv("STYLE", "on")
    todo = host.todo(gates={"review": ["true"]}, env={"review": ["STYLE"]})
    review = ["sh", "-c", 'head -qn1 "$0" "$1"; echo $STYLE', "{task_file}", "{diff_file}"]
    diff = write(host.folder / "scratch/work.diff", "+new\n")
    assert todo.verify(command=review, role="review", diff_file=diff) == (None, "# Fix\n+new\non")
    assert todo.verify("echo $STYLE") == (None, "")


def test_a_report_comes_out_but_cannot_lead_to_a_file_that_the_verifier_did_not_see(host):
    todo, report = host.todo(), host.folder / "reports/report.xml"
    earlier = write(report.with_name("earlier.xml"), "")
    link = f"ln -s {host.app}/settings.py $ONCEPROOF_REPORT"
    assert todo.verify(link, seen(earlier), report=report) == (None, "")
    assert not os.path.lexists(report)
    todo.verify(
        "mkdir $ONCEPROOF_REPORT", f"{link}/a.xml", "touch $ONCEPROOF_REPORT/b.xml", report=report
    )
    assert [path.name for path in report.iterdir()] == ["b.xml"]


def test_a_worker_cannot_push_to_the_base_or_overwrite_a_shared_object(host):
    todo = host.todo()
    found = todo.work(
        FIX,
        "git commit -qam Fix",
        f"! git push -q {host.repo} HEAD:refs/heads/pushed 2>/dev/null",
        "shared=$(cat .git/objects/info/alternates)",
        "for f in $(find $shared -type f); do chmod u+w $f 2>/dev/null && echo $f; done",
        "find $shared -type f | grep -qc .",
    )
    assert printed(found) == []
    assert git(host.repo, "branch", "--format=%(refname:short)").split() == ["main", found.branch]


def test_a_worker_reads_no_other_todos_work_through_git(host):
    first = host.todo()
    first.work("echo unpublished > idea.txt")
    first.verify()
    blob = git(host.repo, "rev-parse", f"{first.commit}:idea.txt")
    assert printed(host.todo().work(f"git cat-file -e {blob} || echo unknown")) == ["unknown"]


def test_a_package_that_uv_linked_into_a_virtualenv_is_not_written_through_its_cache(
    host, monkeypatch
):
    packages, cached = virtualenv(host.home / "venv"), host.home / ".cache/uv/archive-v0/abc"
    for name in ("lib.py", "lib-1.dist-info/METADATA"):
        (packages / name).parent.mkdir(exist_ok=True)
        os.link(write(cached / name, "as installed"), packages / name)
    put_on_path(monkeypatch, host.home / "venv/bin")
    todo = host.todo(sandbox={"writable": ["~/.cache/uv"]})
    todo.work(f"mkdir {cached}/../new", f"echo edited > {cached}/lib.py")
    assert cached.with_name("new").exists()
    assert (packages / "lib.py").read_text() == "as installed"


@pytest.mark.parametrize(
    ("key", "path", "reason"),
    [
        ("readable", "home", "would expose"),
        ("readable", "git/shop", "would expose"),
        ("readable", "link", "would expose .*srv/app/.onceproof"),
        ("readable", "/proc/1", "would expose /proc"),
        ("writable", "git/shop/.git/refs", "would expose"),
        ("writable", "home/venv/lib", "could change .*home/venv"),
        ("writable", "home/.gitconfig", "could change"),
        ("writable", "checks", "could change .*checks/run.sh"),
        ("writable", "/usr/local/share", "could change /usr"),
    ],
)
def test_a_path_that_would_undo_the_sandbox_is_refused_by_name(
    host, monkeypatch, key, path, reason
):
    (host.folder / "link").symlink_to(host.app / ".onceproof/local")
    write(host.home / "venv/pyvenv.cfg", "")
    put_on_path(monkeypatch, write(host.home / "venv/bin/tool", "").parent)
    verifier = ["sh", str(write(host.folder / "checks/run.sh", ""))]
    with pytest.raises(CannotStart, match=f"sandbox.{key} has {host.folder / path}, .*{reason}"):
        host.todo(sandbox={key: [str(host.folder / path)]}, verifier=verifier)


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize(
    "reads",
    [
        'verifier = ["sh", "FILE"]',
        'verifier = ["sh", "FILE"]\nsandbox = false',
        'verifier = ["true"]\ngates = { lint = ["lint", "--rules=FILE"] }',
        'verifier = ["true"]\nsetup = [["sh", "FILE"]]',
    ],
)
def test_no_worker_may_write_what_judges_another_pipeline(host, reads, exists):
    order, file = host.todo().order(), host.folder / "checks/run.sh"
    if exists:
        write(file, "")
    usual = f'repo = "{host.repo}"\nworker = ["true"]'
    writes = f'verifier = ["true"]\nsandbox = {{ writable = ["{file.parent}"] }}'
    text = f"[pipelines.writer]\n{usual}\n{writes}\n[pipelines.reader]\n{usual}\n{reads}"
    toml = write(host.app / "onceproof.toml", text.replace("FILE", str(file)))
    settings = Settings(pipeline_file=toml)
    pipelines = new_registry(lambda: settings).all()
    reason = f"could change {file}, which the pipeline 'reader' reads"
    with pytest.raises(CannotStart, match=reason):
        pipelines["writer"].runner.prepare(order)
    assert pipelines["reader"].runner.prepare(order).succeeded
    assert reason in next(sandboxes(settings)).message


def test_settings_that_are_not_for_everyone_or_hold_our_password_are_found(tmp_path):
    write(tmp_path / "passwd", "postgres:x:101")
    closed = write(tmp_path / "shadow", "", 0o640)
    ours = write(tmp_path / "default/celeryd", "URL=postgresql://postgres:postgres@db/shop")
    passwords = [each.encode() for each in passwords_in(["postgres://postgres:postgres@db/shop"])]
    assert set(map(Path, secrets_under(str(tmp_path), passwords))) == {closed, ours}
