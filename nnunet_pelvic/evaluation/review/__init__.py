"""The offline page on which an oncologist rates contours, and the ratings that it saves."""

from nnunet_pelvic.evaluation.options import ReviewOptions
from nnunet_pelvic.evaluation.review.page import Review, review

__all__ = ["Review", "ReviewOptions", "review"]
