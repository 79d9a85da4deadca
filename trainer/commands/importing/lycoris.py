"""Converting ranks and LyCORIS's adapters, whose options kohya and SimpleTuner pass on to that library."""

from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Key, Table

OTHER_ADAPTER = "the adapters here are lora, dora, lokr and loha; a LoRA stands in"
_MAX_RANK = 4096


def put_lycoris(draft: Draft, options: Table, rank: Key, alpha: Key) -> None:
    algorithm, dora = options.get("algo", str, "lora"), options.get("dora_wd", bool)
    if algorithm.value.lower() == "loha":
        draft.put("lora.kind", "loha", algorithm)
        put_rank(draft, rank, alpha)
        return
    if algorithm.value.lower() != "lokr":
        if algorithm.value.lower() not in ("lora", "locon"):
            algorithm.lose(OTHER_ADAPTER)
        draft.put("lora.kind", "dora" if dora.value else "lora", algorithm, dora)
        put_rank(draft, rank, alpha)
        return
    draft.put("lora.kind", "lokr", algorithm)
    put_lokr(draft, rank, alpha, options.get("factor", int, -1), options.get("full_matrix", bool))


def put_lokr(draft: Draft, rank: Key, alpha: Key, factor: Key, full: Key) -> None:
    if factor.value > 0:
        draft.copy("lora.factor", factor)
    factor.ignore("the same as the default here")
    if full.value or rank.value > _MAX_RANK:
        # A huge rank is how LyCORIS is asked for a full second matrix, and it then ignores alpha.
        draft.put("lora.rank", _MAX_RANK, rank, full)
        alpha.ignore()
    else:
        put_rank(draft, rank, alpha)


def put_rank(draft: Draft, rank: Key, alpha: Key) -> None:
    draft.copy("lora.rank", rank)
    draft.put("lora.alpha", alpha.value or draft.get("lora.rank"), alpha)  # 0 means the rank
