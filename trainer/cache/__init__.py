"""The cache: the whole contract between preprocessing and training. docs/formats.md describes its files.

Preprocessing begins in `builder`. It takes a data set through three stages:

1. `planning` finds the usable images, with the help of `scanning` and `pairing`. `data_checks` and `summary` judge
   that plan. `steadytune plan`, `steadytune preview` and `freshness` use the same plan.
2. `samples` computes the keys of each sample's entries, and `encoding` makes those that the `inventory` lacks.
3. `manifest_writer` lists the samples and their entries in a `manifest`.

Training begins in `compatibility`, which finds its manifest, and then needs only `reader`.
"""
