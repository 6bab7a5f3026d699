"""Build the fine-tuned zoo: python -m benchmarks.finetuned [PATTERN]

Finished models are kept, so the command can be stopped and run again.
"""

import sys

from benchmarks.finetuned.recipes import recipes
from benchmarks.finetuned.tasks import train_for_task
from benchmarks.finetuned.training import train

for recipe in recipes(*sys.argv[1:]):
    if not recipe.folder.exists():
        (train if getattr(recipe, "task", "headless") == "headless" else train_for_task)(recipe)
        print(recipe.name, recipe.truth, flush=True)
