# yaml-language-server: $schema=../../docs/spec.schema.json
#
# Will this user rate this film 8 or more? About 500 ratings a day, 2013-02-28 to 2013-09-01.
# MovieTweetings is by Simon Dooms of Ghent University, under the MIT licence. Put ratings.dat and movies.dat from
# snapshots/100K of https://github.com/sidooms/MovieTweetings in data/movietweetings/.
name: movietweetings
logs:
  path: ${FRESHRANK_TEST_DATA:-../../data}/movietweetings/ratings.dat
  format: csv
  delimiter: "::"
  columns: [user_id, movie_id, rating, rated_at]
  time: rated_at
  joins:
    - path: ${FRESHRANK_TEST_DATA:-../../data}/movietweetings/movies.dat
      format: csv
      delimiter: "::"
      columns: [movie_id, title, genres]
      key: movie_id
labels:
  liked: rating >= 8
group: user_id
features:
  categorical: [user_id, movie_id]
  multi:
    genres: {separator: "|"}
train:
  history: all
holdout:
  # Steadies the AUC, but the model lags ten days behind. Without this line it lags two.
  min_rows: 5000
