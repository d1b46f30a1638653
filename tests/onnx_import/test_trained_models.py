"""What skl2onnx and onnxmltools write, against the trained model's own predictions."""

import lightgbm
import numpy as np
import onnxmltools
import pytest
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from skl2onnx.common import data_types
from sklearn import ensemble, linear_model, preprocessing, svm
from sklearn.base import clone, is_classifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import fusile
from tests.oracle import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning")

FEATURES, TRAINED = 6, 300
WORDS = np.array(["oak", "élan", "a b", "yew"], object)
FEW = {"n_estimators": 9, "random_state": 0}
BOOSTED = {**FEW, "n_jobs": 1}

ANY_LABELS = {
    "tree": DecisionTreeClassifier(random_state=0),
    "forest": ensemble.RandomForestClassifier(**FEW),
    "boosting": ensemble.GradientBoostingClassifier(**FEW),
    "logistic": make_pipeline(preprocessing.StandardScaler(), SelectKBest(k=4), linear_model.LogisticRegression()),
    "ridge": make_pipeline(preprocessing.Normalizer(), linear_model.RidgeClassifier()),
    "linear machine": svm.LinearSVC(),
    "radial machine": svm.SVC(),
    "machine with chances": svm.SVC(kernel="poly", probability=True, random_state=0),
    "lightgbm": lightgbm.LGBMClassifier(**BOOSTED, verbose=-1),
}
REGRESSORS = {
    "forest": ensemble.ExtraTreesRegressor(**FEW),
    "boosting": ensemble.GradientBoostingRegressor(**FEW),
    "linear": make_pipeline(preprocessing.RobustScaler(), linear_model.LinearRegression()),
    "machine": svm.SVR(kernel="sigmoid", gamma=0.01),
    "outliers": svm.OneClassSVM(),
    "lightgbm": lightgbm.LGBMRegressor(**BOOSTED, objective="poisson", verbose=-1),
    "xgboost": xgboost.XGBRegressor(**BOOSTED),
}


def samples(rng, classes=0):
    x = rng.standard_normal((TRAINED + 50, FEATURES), np.float32)
    scores = x @ rng.standard_normal((FEATURES, max(classes, 1))) + rng.standard_normal((len(x), 1)) / 4
    return x, scores.argmax(1) if classes else np.abs(scores[:, 0])


def converted(model, x):
    declared = [("X", FloatTensorType([None, FEATURES]))]
    if isinstance(model, lightgbm.LGBMModel):
        return onnxmltools.convert_lightgbm(model, initial_types=declared)
    if isinstance(model, xgboost.XGBModel):
        return onnxmltools.convert_xgboost(model, initial_types=declared)
    return to_onnx(model, x[:1])


def assert_predicts(model, x, y, **fitting):
    """Returns the engine."""
    model, unseen = clone(model).fit(x[:TRAINED], y[:TRAINED], **fitting), x[TRAINED:]
    engine = fusile.compile(converted(model, x))
    predicted, *scores = engine.run({"X": unseen})
    if not is_classifier(model):
        np.testing.assert_allclose(predicted.ravel(), model.predict(unseen).ravel(), rtol=1e-4, atol=1e-4)
        return engine
    assert predicted.tolist() == model.predict(unseen).tolist()
    if hasattr(model, "predict_proba"):
        [chances], expected = scores, model.predict_proba(unseen)
        if isinstance(chances, list):
            assert all(list(row) == model.classes_.tolist() for row in chances)
            chances = [list(row.values()) for row in chances]
        np.testing.assert_allclose(chances, expected, atol=1e-4)
    return engine


@pytest.mark.parametrize("labels", [np.array([-3, 7]), WORDS], ids=["two numbers", "four words"])
@pytest.mark.parametrize("name", ANY_LABELS)
def test_classifiers(rng, name, labels):
    x, y = samples(rng, len(labels))
    assert_predicts(ANY_LABELS[name], x, labels[y])


@pytest.mark.parametrize("name", REGRESSORS)
def test_regressors(rng, name):
    assert assert_predicts(REGRESSORS[name], *samples(rng)).host_steps == []


@pytest.mark.parametrize(
    ("model", "classes"),
    [
        (xgboost.XGBClassifier(**BOOSTED), 2),
        (xgboost.XGBClassifier(**BOOSTED), 3),
        (ANY_LABELS["lightgbm"], 3),
        (ensemble.HistGradientBoostingRegressor(max_iter=5), 0),
        (make_pipeline(SimpleImputer(), preprocessing.Binarizer(), linear_model.LogisticRegression()), 2),
    ],
    ids=["xgboost", "xgboost of three", "lightgbm", "histograms", "imputer"],
)
def test_missing_values(rng, model, classes):
    x, y = samples(rng, classes)
    assert_predicts(model, np.where(rng.random(x.shape) < 0.2, np.nan, x), y)


def test_sets_of_categories(rng):
    x, y = samples(rng)
    x[:, 0] = kinds = rng.integers(12, size=len(x))
    model = lightgbm.LGBMRegressor(**BOOSTED, min_data_per_group=5, min_child_samples=5, cat_smooth=1, verbose=-1)
    assert_predicts(model, x, y + 9 * rng.random(12)[kinds], categorical_feature=[0])


@pytest.mark.parametrize("encoder", [preprocessing.OneHotEncoder(), preprocessing.OrdinalEncoder()], ids=str)
def test_columns_of_words(rng, encoder):
    x = rng.choice(WORDS, (TRAINED + 20, 2))
    assert_predicts(make_pipeline(encoder, linear_model.Ridge()), x, rng.random(len(x)))


def test_a_dict_of_features(target):
    rows = [{"oak": 1.0, "yew": 2.0}, {"yew": 0.5, "élan": 3.0}, {"oak": -1.0}]
    model = make_pipeline(DictVectorizer(sparse=False), linear_model.Ridge()).fit(rows, [1, 2, 4])
    declared = data_types.DictionaryType(data_types.StringTensorType([1]), data_types.FloatTensorType([1]))
    engine = fusile.compile(to_onnx(model, initial_types=[("X", declared)]), target)
    for row in (*rows, {"ash": 9.0}, {}):
        assert_same(engine.run({"X": row}), [model.predict([row])[None].astype(np.float32)])
