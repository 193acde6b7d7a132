# yaml-language-server: $schema=../../docs/spec.schema.json
#
# Avazu's mobile ad clicks, 2014-10-21 to 2014-10-30. Put train.gz from https://www.kaggle.com/c/avazu-ctr-prediction in
# data/avazu/. Unpacked, it is read on every core.
name: avazu
logs:
  path: ${AVAZU:-../../data/avazu}/train*
  format: csv
  time: hour
  time_format: yyMMddHH
  derive:
    hour_of_day: substr(hour, 7, 2)
labels:
  click: click
features:
  categorical: [hour_of_day, banner_pos, site_id, site_domain, site_category, app_id, app_domain, app_category,
    device_id, device_ip, device_model, device_type, device_conn_type, C1, C14, C15, C16, C17, C18, C19, C20, C21]
