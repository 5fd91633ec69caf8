"""The [grpo] table of a recipe."""

from gabctl.train.recipe.declaring import Table


class GrpoSettings(Table, frozen=True):
    pass
