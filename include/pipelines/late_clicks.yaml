# yaml-language-server: $schema=../../docs/spec.schema.json
#
# Impressions and clicks in separate logs. A click may come up to an hour late, so after midnight, and may be logged twice.
name: late_clicks
logs:
  path: ${LOGS:-../../data}/impressions/dt={day}
  tables:
    clicks: {path: "${LOGS:-../../data}/clicks/dt={day}"}
  label_delay: 1h
  sql: |
    SELECT i.*, EXISTS (
      SELECT 1 FROM clicks c
      WHERE c.impression_id = i.impression_id
        AND timestamp(c.clicked_at) BETWEEN timestamp(i.shown_at) AND timestamp(i.shown_at) + INTERVAL 1 HOUR
    ) AS clicked
    FROM logs i
    WHERE timestamp(i.shown_at) >= :start AND timestamp(i.shown_at) < :end
  time: shown_at
  where: coalesce(user_agent, '') NOT ILIKE '%bot%'
labels:
  click: clicked
group: user_id
features:
  categorical: [user_id, item_id]
schedule:
  cron: 30 1 * * *
