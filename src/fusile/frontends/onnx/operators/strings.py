"""Text operators."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from fusile.builder.value import Value, apply, constant
from fusile.errors import FusileError
from fusile.frontends.onnx.registry import Ints, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dtypes import FLOAT32, STRING
from fusile.ir.guards import Guard
from fusile.ops import patterns, strings


@imports("StringConcat")
def string_concat(a: Value, b: Value) -> Value:
    return apply(strings.JoinStrings(), a, b)


@imports("StringNormalizer")
def string_normalizer(
    site: Site,
    x: Value,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Value:
    """Letters change case by Unicode's rules, whatever the locale."""
    if x.rank not in (1, 2):
        raise FusileError(f"it takes one row of strings, not {x.shape}")
    for rows in x.dims[:-1]:
        site.assume(Guard(rows, "==", 1, "it takes one row of strings, not {}"))
    if stopwords:
        kept = apply(strings.DropWords(tuple(stopwords), bool(is_case_sensitive), site.fresh_size()), x)
        x = kept.unsqueeze(*range(x.rank - 1))
    return x if case_change_action == "NONE" else apply(strings.ChangeCase(case_change_action.lower()), x)


@imports("StringSplit")
def string_split(site: Site, x: Value, *, delimiter: str = "", maxsplit: int = -1) -> list[Value]:
    return apply(strings.SplitStrings(site.fresh_size(), delimiter, maxsplit), x).parts


@imports("RegexFullMatch")
def regex_full_match(x: Value, *, pattern: str = "") -> Value:
    return apply(patterns.FullMatch(pattern, in_re2=True), x)


@imports("Tokenizer", domain="com.microsoft")
def tokenizer(
    site: Site,
    x: Value,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Value:
    if not separators and not tokenexp:
        raise FusileError("it needs separators or a tokenexp")
    by_character = not any(separators) if separators else tokenexp == "."
    token = "(?s)." if by_character else "" if separators else tokenexp
    return apply(patterns.Tokenize(site.fresh_size(), tuple(separators), token, mincharnum, bool(mark), pad_value), x)


@imports("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    if mode not in ("TF", "IDF", "TFIDF"):
        raise FusileError(f"its mode must be TF, IDF or TFIDF, not {mode!r}")
    pool: tuple[str | int, ...] = tuple(pool_strings) if x.dtype == STRING else pool_int64s
    ngrams = [
        pool[first : first + length]
        for length, (start, end) in enumerate(pairwise([*ngram_counts, len(pool)]), 1)
        for first in range(start, min(end, len(pool)), length)
    ]
    if len(ngrams) != len(ngram_indexes):
        raise FusileError(f"its pool has {len(ngrams)} n-grams for {x.shape}, but {len(ngram_indexes)} indexes")
    counted = [at for at, ngram in enumerate(ngrams) if min_gram_length <= len(ngram) <= max_gram_length]
    width = max(ngram_indexes) + 1
    columns = tuple(ngram_indexes[at] for at in counted)
    counts = apply(strings.CountNgrams(tuple(ngrams[at] for at in counted), columns, width, max_skip_count), x)
    if mode == "TF":
        return counts
    scales = np.ones(width, FLOAT32)
    scales[list(ngram_indexes)] = weights or 1
    return (counts.at_most(1) if mode == "IDF" else counts) * constant(scales)
