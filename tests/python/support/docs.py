import re
from pathlib import Path

ROOT = Path(__file__).parents[3]


def snippets(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_examples(page, **names):
    first, *others = snippets(f"docs/{page}")
    for code in (first, *others):
        exec(code, names)
    return names
