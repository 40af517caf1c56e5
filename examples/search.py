"""A scikit-learn search over one shared data set. Each trial is a task, and returns its fitted model."""

from functools import partial
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.datasets import load_digits
from sklearn.model_selection import ParameterGrid, cross_val_score, train_test_split
from sklearn.svm import SVC

import actors
import runtime

# A fitted model is not plain data, so it travels as a pickle.
actors.allow_pickle(BaseEstimator)

GRID = ParameterGrid({"C": [0.1, 10], "gamma": [0.0001, 0.001, 0.01]})


def try_parameters(training: tuple[Any, Any], parameters: dict[str, float]) -> tuple[float, SVC]:
    model = SVC(**parameters)
    score = cross_val_score(model, *training, cv=3).mean()
    return float(score), model.fit(*training)


def main() -> None:
    images, test_images, labels, test_labels = train_test_split(*load_digits(return_X_y=True), random_state=0)
    with (
        runtime.sync.open_cluster() as cluster,
        # Each node gets the data once, and its workers map that copy.
        cluster.share((images, labels)) as training,
        cluster.map(partial(try_parameters, training), GRID) as trials,
    ):
        score, model = max(trials, key=lambda trial: trial[0])
    print(f"Best of {len(GRID)}: C={model.C}, gamma={model.gamma}, scoring {score:.4f} in cross-validation")
    print(f"Accuracy on held-out digits: {model.score(test_images, test_labels):.4f}")


if __name__ == "__main__":
    main()
