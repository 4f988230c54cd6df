"""Shows that the simulation can fail: plants each fault of mutants.py, and expects it to be caught.

scripts/mutate runs this. The checkout is never changed: the edited files are copied into the build
directory, where the linker prefers them to the core's own.
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

import tier_mutants
from mutants import MUTANTS as COMMIT_MUTANTS

ROOT = Path(__file__).parents[2]
MUTANTS = COMMIT_MUTANTS + tier_mutants.MUTANTS


def edited_files(mutant):
    """The text of each file that the mutant changes. Spaces and line breaks in `old` match any."""
    texts = {}
    for file, old, new in mutant.edits:
        text = texts.get(file) or (ROOT / "core" / file).read_text()
        found = list(re.finditer(r"\s*".join(map(re.escape, re.findall(r"\w+|\S", old))), text))
        if len(found) != 1:
            raise LookupError(f"{mutant.name}: core/{file} has {len(found)} places with: {old}")
        start, end = found[0].span()
        texts[file] = text[:start] + new.replace("@", text[start:end]) + text[end:]
    return texts


def check(mutants):
    """Fails for each mutant whose code has been renamed or moved. It builds nothing."""
    stale = []
    for mutant in mutants:
        try:
            edited_files(mutant)
        except (LookupError, OSError) as error:
            stale.append(str(error))
    if stale:
        sys.exit("\n".join([*stale, "bring tests/simulation/mutants.py up to date"]))


def build(directory, target):
    command = ["ninja", "--quiet", "-C", directory, target]
    made = subprocess.run(command, capture_output=True, text=True)
    if made.returncode != 0:
        sys.exit(made.stdout + made.stderr)
    return directory / "tests/simulation" / target


def first_violation(program, *arguments):
    """Only a broken promise counts: neither a crash, nor an event that has ceased to occur."""
    output = subprocess.run([program, *arguments], capture_output=True, text=True).stdout
    found = re.search(r"^FAILED in (run \d+: \[replay.{0,150})", output, re.MULTILINE)
    return found and found[1]


def hunt(mutant, directory, seeds):
    """Returns how the simulation has caught the mutant, or None if it has survived."""
    patched = directory / "tests/simulation/patched"
    shutil.rmtree(patched, ignore_errors=True)
    for file, text in edited_files(mutant).items():
        (patched / file).parent.mkdir(parents=True, exist_ok=True)
        (patched / file).write_text(text)
    program = build(directory, "mutant")
    if violation := first_violation(program):
        return f"the slice that CI runs, in {violation}"
    violation = first_violation(program, "seeds", "0", str(seeds))
    return violation and f"the seeds, in {violation}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the mutants to try; by default, all")
    parser.add_argument("--build", type=Path, help="without it, only check that they all apply")
    parser.add_argument("--seeds", type=int, default=20_000, help="how many one may survive")
    options = parser.parse_args()
    if unknown := set(options.names) - {mutant.name for mutant in MUTANTS}:
        parser.error(f"there is no mutant {min(unknown)}")
    mutants = [one for one in MUTANTS if one.name in options.names or not options.names]
    check(mutants)
    if options.build is None:
        return
    if subprocess.run([build(options.build, "simulation")], capture_output=True).returncode != 0:
        sys.exit("the simulation fails without any mutant")
    caught = 0
    for mutant in mutants:
        how = hunt(mutant, options.build, options.seeds)
        caught += how is not None
        print(f"{mutant.name}: {f'caught by {how}' if how else 'SURVIVED'}", flush=True)
    print(f"{caught} of {len(mutants)} mutants were caught")
    sys.exit(caught < len(mutants))


if __name__ == "__main__":
    main()
