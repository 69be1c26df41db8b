"""Triangle attention: every row of a pair array attends with one shared bias."""
