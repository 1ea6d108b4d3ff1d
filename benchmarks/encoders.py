"""The default encoder of text, and fine-tuning a backbone. Real data; the defaults were tuned on seeds from 100."""

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from alma_lightning.cases import Split
from benchmarks import data
from benchmarks.common import fit, means, without_verdict


def percent_right(source, seed):
    with without_verdict():
        return 100 * fit(source, seed)[0].metrics["stages"][0]["accuracy"]


def tf_idf(cases):
    """Words and pairs, with the penalty chosen on the validation rows."""
    texts, labels = cases.table["Review Text"].where(cases.present["review"].numpy(), ""), cases.labels.numpy()
    rows = {split: cases.rows(split).numpy() for split in Split}
    terms = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True).fit(texts.iloc[rows[Split.TRAIN]])
    parts = {
        split: (terms.transform(texts.iloc[of_split]), labels[of_split])
        for split, of_split in rows.items()
        if split != Split.UNUSED and len(of_split)
    }
    models = [LogisticRegression(C=strength, max_iter=500).fit(*parts[Split.TRAIN]) for strength in (1, 3, 10, 30, 100)]
    return max(models, key=lambda model: model.score(*parts[Split.VALIDATION])).score(*parts[Split.TEST])


def text(seeds):
    found = []
    for seed in seeds:
        ours = percent_right(source := data.reviews(), seed)
        theirs = 100 * tf_idf(source.cases)
        found.append({"% right": ours, "TF-IDF with logistic regression": theirs, "difference": ours - theirs})
    return [means(found, 1)]


def fine_tuning(seeds):
    found = []
    for seed in seeds:
        frozen, tuned = (percent_right(data.fashion(training=way), seed) for way in ("frozen", "finetune"))
        found.append({"% right, frozen": frozen, "fine-tuned": tuned, "difference": tuned - frozen})
    return [means(found, 1)]
