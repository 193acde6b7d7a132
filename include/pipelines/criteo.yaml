# yaml-language-server: $schema=../../docs/spec.schema.json
#
# Criteo's click logs: tab-separated, with no header and no time. Name each day's file for a date, as in
# data/criteo/2026-01-01.gz. For the lone train.txt of the Kaggle set, make that the path: it is then the day that is run.
name: criteo
logs:
  path: ${CRITEO:-../../data/criteo}/{day}*
  format: csv
  delimiter: "\t"
  columns: [clicked, I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13,
    C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13,
    C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]
labels:
  click: clicked
features:
  numeric: [I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13]
  categorical: [C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13,
    C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]
