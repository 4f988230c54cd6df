"""Runs the code in the manual, as a reader who copies it would."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
SECONDS_FOR_A_PAGE = 240
_END_OF_OUTPUT = "--- end of a command's output ---"


def read_page(name):
    """The text of the one page that has this file name, in whichever folder it is."""
    (page,) = [page for page in PAGES if page.name == Path(name).name]
    return page.read_text()


def snippets(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", read_page(page), re.DOTALL)


def run_examples(page, **names):
    """Runs a page's `python` blocks in this process, and returns the names that they define."""
    first, *others = snippets(page)
    for code in (first, *others):
        exec(code, names)
    return names


def write_files(page, directory):
    """Writes each block that the page introduces with "Save this as `NAME`:" to that file."""
    pattern = r"Save\sthis\sas\s`([^`]+)`:\n\n```\w+\n(.*?)```"
    for name, text in re.findall(pattern, read_page(page), re.DOTALL):
        (directory / name).write_text(text)


def follow_guide(page, directory, **variables):
    """Writes a page's files, runs its `console` blocks in one shell, and returns all the output.

    Each command must succeed and print what the page shows below it, where "..." stands for any
    text within a line and "<id>" for a save id. Runs of spaces count as one, because a table's
    columns vary in width.
    """
    write_files(page, directory)
    session = "".join(snippets(page, "console"))
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", session, re.MULTILINE)
    assert steps, f"{page} has no commands"
    script = "".join(f'{command}\necho "{_END_OF_OUTPUT}"\n' for command, _ in steps)
    outputs = run_shell(script, directory, **variables).split(f"{_END_OF_OUTPUT}\n")[:-1]
    for (command, shown), printed in zip(steps, outputs, strict=True):
        pattern = ".*".join(map(re.escape, _squeezed(shown).split("...")))
        pattern = pattern.replace("<id>", "[0-9]{18}-[0-9a-f]{12}")
        assert re.fullmatch(pattern, _squeezed(printed)), f"$ {command}\n{printed}"
    return "".join(outputs)


def run_shell(script, directory, **variables):
    """The standard output of a bash script, which finds this Python's programs first."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    with subprocess.Popen(
        ["bash", "-e", "-c", script],
        cwd=directory,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            printed, errors = shell.communicate(timeout=SECONDS_FOR_A_PAGE)
        finally:
            # Ends any background job. torchrun passes SIGTERM on to its ranks, but not SIGKILL.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)
    assert shell.returncode == 0, printed + errors
    return printed


def _squeezed(text):
    return "\n".join(" ".join(line.split()) for line in text.splitlines())
