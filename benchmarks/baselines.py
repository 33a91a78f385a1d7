"""The bundled models' metrics, each beside a simple baseline on the same split."""

import tempfile

import numpy as np
from estimator_harness_models.recommender.model_def import load_ratings
from estimator_harness_models.wide_deep.model_def import CATEGORIES, load_flights
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder

import estimator_harness as eh


def flights_auc():
    """Logistic regression on the wide half's features: the categories and their crosses."""

    def features(flights):
        text = flights[CATEGORIES].astype(str)
        day = text["month"] + "/" + text["day"]
        return text.assign(date=day, slot=day + " " + text["hour"], fleet=day + text["carrier"])

    train, validation = load_flights()
    encoder = OneHotEncoder(handle_unknown="ignore").fit(features(train))
    model = LogisticRegression(max_iter=500).fit(encoder.transform(features(train)), train["late"])
    scores = model.decision_function(encoder.transform(features(validation)))
    return roc_auc_score(validation["late"], scores)


def ratings_rmse():
    """The global mean plus a bias for each user and film, at the best of four penalties."""
    train, validation = load_ratings()
    encoder = OneHotEncoder(handle_unknown="ignore")
    known = encoder.fit_transform(train[["userId", "movieId"]])
    held_out = encoder.transform(validation[["userId", "movieId"]])
    errors = (
        Ridge(penalty).fit(known, train["rating"]).predict(held_out) - validation["rating"]
        for penalty in (1, 3, 5, 10)
    )
    return min(np.sqrt(np.mean(error**2)) for error in errors)


if __name__ == "__main__":
    for model, metric, baseline, config in (
        ("wide_deep", "auc", flights_auc, {}),
        ("recommender", "rmse", ratings_rmse, {"workers": 2}),
    ):
        with tempfile.TemporaryDirectory() as run_dir:
            ours = eh.train(model, config, run_dir=run_dir).metrics[metric]
        print(f"{model}: {metric} {ours:.4f}, baseline {baseline():.4f}")
