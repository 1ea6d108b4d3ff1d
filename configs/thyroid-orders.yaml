# 9,172 real records of the Garvan Institute, with the hormones that the doctors ordered. docs/benchmarks.md#data has the source.
seed_everything: 0
trainer:
  default_root_dir: runs/thyroid-orders
data:
  class_path: TableDataModule
  init_args:
    path: thyroid-orders/records.csv.gz
    id: record
    date: date
    label: diagnosis
    modalities:
      - name: chart
        cost: 0
        given: true
        columns: [age, sex, on_thyroxine, query_on_thyroxine, on_antithyroid_meds, sick, pregnant, thyroid_surgery,
          I131_treatment, query_hypothyroid, query_hyperthyroid, lithium, goitre, tumor, hypopituitary, psych]
      - {name: TSH, cost: 22.78, columns: [TSH]}
      - {name: TT4, cost: 14.51, columns: [TT4]}
      - {name: T4U, cost: 11.41, columns: [T4U]}
      - {name: T3, cost: 11.41, columns: [T3]}
      - {name: TBG, cost: 15, columns: [TBG]}
model:
  within_orders: true
  alpha: 0.02
