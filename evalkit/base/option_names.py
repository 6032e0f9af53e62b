"""Patterns for the names that programs give their options, by what the option sets.

They find the options that no test or loop leads to. The values must fit as well.
"""

SETTINGS = {
    "batch size": r"batch_?size|(^|_)(bs|bsz|batch)$",
    "precision": r"precision$|dtype$|(^|_)([bf][fp]16|half|amp|autocast)($|_)",
    "length": r"(max|seq|pad).*len|block_size|max_tokens",
    "passes": r"beam|overlap|(^|_)(tta|augment|mirror|flip)|(^|_)(n|num)_.*(samples|passes)",
    "search": r"beam|top_?[kn]|max_(det|cand|prop)|nms|per_im|(score|conf).*thr|^(conf|k)$",
    "workers": r"workers$",
    "cache": r"(use|kv)_cache",
    "period": r"^(?!.*(sanity|accum)).*(val|eval).*_(every|interval|steps|freq|period)",
}
