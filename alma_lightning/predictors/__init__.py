"""Beliefs for a case from whichever modalities it has bought. A predictor is made of estimators."""
