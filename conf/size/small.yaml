# @package _global_
# What this size means for each recipe is in recipe_size/.
size: small
