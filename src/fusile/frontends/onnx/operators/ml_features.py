"""The operators of `ai.onnx.ml` that prepare features, and those on maps."""

from typing import Any

import numpy as np

from fusile.builder.casts import convert
from fusile.builder.tables import find, translate
from fusile.builder.value import Value, apply, concat, constant, iota, where
from fusile.errors import FusileError
from fusile.frontends.onnx.operators.ml_scores import Table, as_rows, imports_ml, labels_from, table
from fusile.frontends.onnx.site import Site
from fusile.ir.capacity import check_memory
from fusile.ir.dims import minimum, product
from fusile.ir.dtypes import FLOAT32, FLOAT64, INT64, STRING, Array, DType, is_float
from fusile.ir.shape import MapShape
from fusile.ops import maps
from fusile.ops.categories import KnownCategory
from fusile.ops.pointwise import Ceil, Floor, IsNaN

_CASTS: dict[str, DType] = {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": STRING}


def _working(x: Value) -> Value:
    return x.astype(FLOAT64 if x.dtype == FLOAT64 else FLOAT32)


def _per_feature(x: Value, values: Array) -> Value:
    """One value for all features, or one for each."""
    return constant(values[0] if len(values) == 1 else values, x.dtype)


@imports_ml("Scaler")
def scaler(x: Value, *, offset: Table = (), scale: Table = ()) -> Value:
    x = _working(x)
    return ((x - _per_feature(x, table(offset, 0))) * _per_feature(x, table(scale, 1))).astype(FLOAT32)


@imports_ml("Normalizer")
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    if norm not in ("MAX", "L1", "L2"):
        raise FusileError(f"its norm is MAX, L1 or L2, not {norm!r}")
    x, axis = _working(x), x.axis(-1)
    size = x.max(axis) if norm == "MAX" else abs(x).sum(axis) if norm == "L1" else (x * x).sum(axis).sqrt()
    return (x / where(size.equals(0), 1, size)).astype(FLOAT32)


@imports_ml("Binarizer")
def binarizer(x: Value, *, threshold: float = 0) -> Value:
    return ((x if is_float(x.dtype) else x.astype(FLOAT64)) > threshold).astype(x.dtype)


@imports_ml("Imputer")
def imputer(
    x: Value,
    *,
    imputed_value_floats: Table = (),
    imputed_value_int64s: Table = (),
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Value:
    if not len(values := table(imputed_value_floats, imputed_value_int64s)):
        raise FusileError("it has no values to impute")
    replaced = replaced_value_float if is_float(values.dtype) else replaced_value_int64
    return where(apply(IsNaN(), x) if np.isnan(replaced) else x.equals(replaced), _per_feature(x, values), x)


@imports_ml("ArrayFeatureExtractor")
def array_feature_extractor(x: Value, indices: Value) -> Value:
    """A vector gives one row."""
    picked = x.gather(indices.reshape(indices.shape.elements), -1)
    return picked.unsqueeze(0) if x.rank == 1 else picked


@imports_ml("FeatureVectorizer")
def feature_vectorizer(*inputs: Value, inputdimensions: Table) -> Value:
    """Each input is cut, or filled up with zeros, to its width."""
    if len(widths := table(inputdimensions, dtype=INT64).tolist()) != len(inputs):
        raise FusileError(f"it has {len(inputs)} inputs, but {len(widths)} inputdimensions")
    parts = []
    for x, width in zip(inputs, widths, strict=True):
        x = as_rows(x.reshape(x.dims[0], product(x.dims[1:])) if x.rank > 2 else x).astype(FLOAT32)
        parts.append(x.slice(1, 0, kept := minimum(x.dims[1], width)))
        if kept != width:
            parts.append(x.like(0).broadcast(x.dims[0], width - kept))
    return concat(parts, 1)


@imports_ml("OneHotEncoder")
def one_hot_encoder(x: Value, *, cats_int64s: Table = (), cats_strings: Table = (), zeros: int = 1) -> Value:
    if not len(categories := table(cats_strings, cats_int64s)):
        raise FusileError("it has no categories")
    found = find(x if x.dtype == STRING else _whole(x), categories)
    if not zeros:
        found = apply(KnownCategory(len(categories)), found, x)
    return found.unsqueeze(-1).equals(iota(len(categories))).astype(FLOAT32)


def _whole(x: Value) -> Value:
    """Without fractions. A NaN stays one, where a cast might turn it into a category."""
    return where(x < 0, apply(Ceil(), x), apply(Floor(), x)) if is_float(x.dtype) else x


@imports_ml("CategoryMapper")
def category_mapper(
    x: Value,
    *,
    cats_int64s: Table = (),
    cats_strings: Table = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    numbers, words = table(cats_int64s, dtype=INT64)[::-1], table(cats_strings, dtype=STRING)[::-1]
    if x.dtype == STRING:
        return translate(x, words, numbers, default_int64)
    return translate(x, numbers, words, default_string)


@imports_ml("LabelEncoder")
def label_encoder_by_place(x: Value, *, classes_strings: Table = (), **defaults: Any) -> Value:
    return category_mapper(x, cats_int64s=np.arange(np.size(classes_strings)), cats_strings=classes_strings, **defaults)


@imports_ml("LabelEncoder", since=2)
def label_encoder(
    site: Site,
    x: Value,
    *,
    keys_tensor: Table = (),
    keys_strings: Table = (),
    keys_int64s: Table = (),
    keys_floats: Table = (),
    values_tensor: Table = (),
    values_strings: Table = (),
    values_int64s: Table = (),
    values_floats: Table = (),
    default_tensor: Table = (),
    default_string: str = "_Unused",
    default_int64: int = -1,
    default_float: float = -0.0,
) -> Value:
    """Of equal keys, the last counts from opset 4 on."""
    keys = table(keys_tensor, keys_strings, keys_int64s, keys_floats)
    values = table(values_tensor, values_strings, values_int64s, values_floats)
    default = default_string if values.dtype == STRING else default_float if is_float(values.dtype) else default_int64
    order = slice(None, None, -1 if site.opset >= 4 else 1)
    return translate(x, keys[order], values[order], table(default_tensor, [default])[0])


@imports_ml("ZipMap")
def zip_map(x: Value, *, classlabels_int64s: Table = (), classlabels_strings: Table = ()) -> Value:
    return apply(maps.MakeMaps(), constant(labels_from(classlabels_strings, classlabels_int64s)), as_rows(x))


def _values_at(x: Value, keys: Array, absent_text: str) -> Value:
    """One row, with zero for a number that is absent."""
    if not isinstance(x.shape, MapShape):
        raise FusileError(f"it takes a map, not {x.shape}")
    dtype = x.shape.parts[1].dtype
    return apply(maps.ValuesAt(), x, constant(keys), constant(absent_text if dtype == STRING else 0, dtype)).unsqueeze(
        0
    )


@imports_ml("DictVectorizer")
def dict_vectorizer(x: Value, *, int64_vocabulary: Table = (), string_vocabulary: Table = ()) -> Value:
    return _values_at(x, table(string_vocabulary, int64_vocabulary), "")


@imports_ml("CastMap")
def cast_map(site: Site, x: Value, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Value:
    if cast_to not in _CASTS or map_form not in ("DENSE", "SPARSE"):
        raise FusileError(f"it casts DENSE or SPARSE by one of {list(_CASTS)}, not {map_form!r} by {cast_to!r}")
    if map_form == "DENSE":
        return convert(apply(maps.SortedValues(site.fresh_size()), x).unsqueeze(0), _CASTS[cast_to])
    check_memory(max_map * INT64.itemsize)
    return convert(_values_at(x, np.arange(max_map), "0"), _CASTS[cast_to])
