"""The report and the tables that `evaluate` writes."""

from nnunet_pelvic.files import Contents, contains, has_columns

CONTENTS: Contents = {
    "metrics.csv": has_columns("case", "dsc", "format_version"),
    "cases.csv": has_columns("case", "mean_dsc", "format_version"),
    "notes.csv": has_columns("kind", "detail", "format_version"),
    "dvh.csv": has_columns("case", "contours", "format_version"),
    "constraints.csv": has_columns("case", "constraint", "format_version"),
    "summary.csv": has_columns("structure", "metric", "format_version"),
    "subgroups.csv": has_columns("trait", "level", "format_version"),
    "tests.csv": has_columns("quantity", "p_holm", "format_version"),
    "observers.csv": has_columns("observer", "model", "rating", "format_version"),
    "report.html": contains("nnunet-pelvic", '<section id="verdict"'),
}
