# yaml-language-server: $schema=../../docs/spec.schema.json
#
# Clicks on fashion items, 2019-11-24 to 2019-11-30. The sample has 38 clicks in 10,000 rows, too few to judge a model
# on, so the gate refuses it: this spec shows what a refusal looks like.
# The Open Bandit Dataset is by Saito, Aihara, Matsutani and Narita, released by ZOZO. Put all.csv and item_context.csv
# from obd/random/all of https://github.com/st-tech/zr-obp (Apache-2.0) in data/open_bandit/.
name: open_bandit
logs:
  path: ${FRESHRANK_TEST_DATA:-../../data}/open_bandit/all.csv
  time: timestamp
  joins:
    - path: ${FRESHRANK_TEST_DATA:-../../data}/open_bandit/item_context.csv
      key: item_id
labels:
  click: click
features:
  categorical:
    - item_id
    - position
    - user_feature_0
    - user_feature_1
    - user_feature_2
    - user_feature_3
    - item_feature_1
    - item_feature_2
    - item_feature_3
  numeric: [item_feature_0]
