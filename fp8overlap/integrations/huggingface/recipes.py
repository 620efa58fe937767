"""One recipe for a whole model, or one for each pattern of module names."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import nn

from ..._nn.recipe import DEFAULT_RECIPE, Recipe, check_recipe

Recipes = Recipe | Mapping[str, Recipe]


def check_recipes(name: str, recipes: Recipes) -> None:
    for pattern, recipe in recipes.items() if isinstance(recipes, Mapping) else [("", recipes)]:
        check_recipe(name, recipe)
        if not isinstance(pattern, str):
            raise TypeError(
                f"{name}: recipe has the key {pattern!r}; its keys must be patterns of module "
                'names, such as "model.layers.0.*".'
            )


def check_patterns(model: nn.Module, recipes: Recipes) -> None:
    """A misspelt pattern would silently leave its layers in FP8."""
    names = [name for name, _ in model.named_modules()]
    for pattern in recipes if isinstance(recipes, Mapping) else ():
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(
                f"parallelize: the recipe's pattern {pattern!r} matches nothing in "
                f"{type(model).__name__}. Match whole names from named_modules(), such as "
                f"{names[len(names) // 2]!r}."
            )


def recipe_of(layer: str, recipes: Recipes) -> Recipe:
    """That of the first pattern which matches the layer, or a module that contains it."""
    if not isinstance(recipes, Mapping):
        return recipes
    matches = (
        recipe
        for pattern, recipe in recipes.items()
        if fnmatchcase(layer, pattern) or fnmatchcase(layer, f"{pattern}.*")
    )
    return next(matches, DEFAULT_RECIPE)
