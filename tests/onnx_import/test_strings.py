"""Text operators."""

import numpy as np
import onnx
import pytest

import fusile
from tests.oracle import assert_agrees, node_model, parse_model

TEXTS = np.array(["abc", "ABC", "a.c", "12", "١٢", "é", "a b", "a\n", "", "[", "a-]", "\u00a0"], object)


def words(*rows):
    return np.array(rows, object)


@pytest.mark.parametrize(
    "pattern",
    [
        r"\d+|\s",
        r"\w+",
        r"[^\W\d]+",
        r"[[:upper:][:digit:]]+",
        r"[[:^alpha:]]",
        r"\p{Ll}+|\pN+",
        r"[\P{L}a]+",
        r"\Qa.c\E|\x{e9}",
        r"(?i)(?P<name>a)bc\z",
        r"[]a-]+|[[]",
        r"a\b.*",
        r"a$",
        r"\p{Latin}+|\p{Arabic}+",
    ],
)
def test_patterns_mean_what_they_do_in_re2(pattern):
    assert_agrees(node_model("RegexFullMatch", {"x": TEXTS}, pattern=pattern), "ref", {"x": TEXTS})


@pytest.mark.parametrize(("pattern", "message"), [("(a", "malformed"), (r"\p{Klingon}", "malformed.*Klingon")])
def test_bad_patterns(pattern, message):
    with pytest.raises(fusile.FusileError, match=message):
        fusile.parse_onnx(node_model("RegexFullMatch", {"x": TEXTS}, pattern=pattern))


def test_a_program_keeps_the_patterns_of_python():
    program = fusile.Program.from_text("main(x: str[n]):\n    return full_match(x, pattern='(?=\\\\d).+')")
    assert program.evaluate({"x": words("1a", "a1", "١٢")})[0].tolist() == [True, False, True]


@pytest.mark.parametrize(
    "cutting",
    [
        {"tokenexp": "[a-zA-Z0-9_]+", "mincharnum": 2},
        {"tokenexp": "a|ab|(b)c+|é*", "mincharnum": 3},
        {"tokenexp": "."},
        {"separators": [""]},
        {"separators": [" ", "(,|,a)", r"\."]},
        {"separators": [r"\s+"], "mincharnum": 3},
    ],
)
@pytest.mark.parametrize("mark", [0, 1])
def test_tokenizer(target, cutting, mark):
    x = words(["abcc, ab.c ééé", "a\nb"], ["", " x,a,,yz abab "])
    attributes = {"mark": mark, "pad_value": "#", "mincharnum": 1, **cutting}
    model = node_model("Tokenizer", {"x": x}, domain="com.microsoft", **attributes)
    assert_agrees(model, target, {"x": x}, {"x": x[1:, :1].copy()})


def test_text_becomes_numbers(target):
    model = parse_model("""g (string[n] x, string[1] suffix) => (pieces, y) {
        joined = StringConcat(x, suffix)
        pieces, counts = StringSplit <delimiter = ","> (joined)
        y = Add(counts, counts)
    }""")
    calls = [{"x": x, "suffix": words(",z")} for x in (words("a,b", ""), words("é,,", "a", "b"))]
    assert assert_agrees(model, target, *calls).variants == 1


def test_normalizer(target):
    model = node_model("StringNormalizer", {"x": words(["a", "b"])}, stopwords=["The"], case_change_action="UPPER")
    engine = fusile.compile(model, target)
    assert engine.run({"x": [["the", "café", "THE", "x"]]})[0].tolist() == [["CAFÉ", "X"]]
    assert engine.run({"x": [["the"]]})[0].tolist() == [[""]]
    assert engine.variants == 1


def test_bytes_are_taken_as_utf8(target):
    engine = fusile.compile(node_model("StringConcat", {"a": words("a"), "b": words("b")}), target)
    assert engine.run({"a": ["é".encode()], "b": words(b"!")})[0].tolist() == ["é!"]
    with pytest.raises(fusile.FusileError, match="Input 'a'"):
        engine.run({"a": words(3), "b": ["!"]})


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_ngrams_of_strings(target, mode):
    x = words(list("abcabcab"), list("aaccbbaa"))
    model = node_model(
        "TfIdfVectorizer",
        {"x": x},
        mode=mode,
        min_gram_length=1,
        max_gram_length=3,
        max_skip_count=2,
        pool_strings=list("ab" + "abca" + "abc"),
        ngram_counts=[0, 2, 6],
        ngram_indexes=[0, 1, 2, 3, 4],
    )
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("weights", [0.5, 2.0, 3.0, 4.0, 5.0]))
    assert_agrees(model, target, {"x": x}, {"x": x[:1, :2].copy()})
