import re
from pathlib import Path

ROOT = Path(__file__).parents[3]


def snippets(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_examples(page, **names):
    (code,) = snippets(f"docs/{page}")
    exec(code, names)
    return names
