"""Classifiers and pipelines as people commonly use them."""

from sklearn import (
    calibration,
    compose,
    decomposition,
    discriminant_analysis,
    dummy,
    ensemble,
    feature_selection,
    gaussian_process,
    impute,
    kernel_approximation,
    linear_model,
    model_selection,
    multiclass,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.pipeline import make_pipeline, make_union

LINEAR = linear_model.LogisticRegression()
TREE = tree.DecisionTreeClassifier(max_depth=2)
PAIR = [("linear", LINEAR), ("tree", TREE)]
ALONE = [
    LINEAR,
    TREE,
    linear_model.LogisticRegressionCV(Cs=2, cv=2),
    linear_model.RidgeClassifier(),
    linear_model.RidgeClassifierCV(),
    linear_model.SGDClassifier(),
    linear_model.Perceptron(),
    discriminant_analysis.LinearDiscriminantAnalysis(),
    discriminant_analysis.QuadraticDiscriminantAnalysis(),
    dummy.DummyClassifier(),
    naive_bayes.GaussianNB(),
    naive_bayes.BernoulliNB(),
    neighbors.KNeighborsClassifier(),
    neighbors.NearestCentroid(),
    neural_network.MLPClassifier((4,), max_iter=5),
    svm.SVC(),
    svm.NuSVC(nu=0.2),
    svm.LinearSVC(),
    gaussian_process.GaussianProcessClassifier(optimizer=None),
    ensemble.RandomForestClassifier(2, n_jobs=-1),
    ensemble.ExtraTreesClassifier(2),
    ensemble.GradientBoostingClassifier(n_estimators=2),
    ensemble.HistGradientBoostingClassifier(max_iter=2),
    ensemble.AdaBoostClassifier(n_estimators=2),
    ensemble.BaggingClassifier(TREE, 2),
    ensemble.VotingClassifier(PAIR, voting="soft"),
    ensemble.StackingClassifier(PAIR, cv=2),
    multiclass.OneVsRestClassifier(LINEAR),
    multiclass.OneVsOneClassifier(LINEAR),
    calibration.CalibratedClassifierCV(cv=2),
]
STEPS = [
    impute.SimpleImputer(),
    preprocessing.StandardScaler(),
    preprocessing.MinMaxScaler(),
    preprocessing.MaxAbsScaler(),
    preprocessing.RobustScaler(),
    preprocessing.Normalizer(),
    preprocessing.PowerTransformer(),
    preprocessing.QuantileTransformer(n_quantiles=5),
    preprocessing.PolynomialFeatures(),
    feature_selection.VarianceThreshold(),
    feature_selection.SelectFromModel(LINEAR),
    decomposition.PCA(2),
    decomposition.TruncatedSVD(1),
    kernel_approximation.Nystroem(n_components=4),
]
ORDINARY = {type(classifier).__name__: classifier for classifier in ALONE} | {
    "SVC with probabilities": svm.SVC(probability=True),
    "isotonic": calibration.CalibratedClassifierCV(TREE, method="isotonic", cv=2),
    "search": model_selection.GridSearchCV(LINEAR, {"C": [0.1, 1]}, cv=2, scoring=None),
    "pipeline": make_pipeline(*STEPS, LINEAR),
    "wider pipeline": make_pipeline(preprocessing.PolynomialFeatures(), ensemble.RandomForestClassifier(2)),
    "union": make_pipeline(make_union(decomposition.PCA(1), preprocessing.StandardScaler()), LINEAR),
    "columns": make_pipeline(
        compose.make_column_transformer((preprocessing.StandardScaler(), [0]), remainder="passthrough"), LINEAR
    ),
}
