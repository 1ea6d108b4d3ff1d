# What MimicDataModule reads unless a job's config gives its own list under the same name.
# The paper names its eight diagnoses, but neither their codes, their order nor its variables: those are our choice.
diagnoses:  # most severe first; a code stands for the codes below it too
  - {name: Pseudomonas infection, icd9: ["041.7"], icd10: ["B96.5"]}
  - {name: E. coli infection, icd9: ["041.4"], icd10: ["B96.2"]}
  - {name: Urinary infection, icd9: ["599.0"], icd10: ["N39.0"]}
  - {name: End stage renal disease, icd9: ["585.6"], icd10: ["N18.6"]}
  - {name: Alcoholic cirrhosis of liver, icd9: ["571.2"], icd10: ["K70.3"]}
  - {name: Acute kidney failure, icd9: ["584"], icd10: ["N17"]}
  - {name: Hypertension, icd9: ["401"], icd10: ["I10"]}
  - {name: Hyperlipidemia, icd9: ["272.2", "272.4"], icd10: ["E78.2", "E78.4", "E78.5"]}
laboratory:  # blood tests, by itemid
  sodium: 50983
  potassium: 50971
  chloride: 50902
  bicarbonate: 50882
  anion gap: 50868
  glucose: 50931
  creatinine: 50912
  urea nitrogen: 51006
  calcium: 50893
  magnesium: 50960
  phosphate: 50970
  hemoglobin: 51222
  hematocrit: 51221
  red cells: 51279
  mcv: 51250
  mch: 51248
  mchc: 51249
  rdw: 51277
  platelets: 51265
  white cells: 51301
  neutrophils: 51256
  lymphocytes: 51244
  monocytes: 51254
  eosinophils: 51200
  basophils: 51146
  inr: 51237
  pt: 51274
  ptt: 51275
  alt: 50861
  ast: 50878
  alkaline phosphatase: 50863
  bilirubin: 50885
  albumin: 50862
  lactate: 50813
  lactate dehydrogenase: 50954
  creatine kinase: 50910
  ph: 50820
  cholesterol: 50907
  hdl cholesterol: 50904
  triglycerides: 51000
tests:
  - Urine culture
  - Blood culture, routine
  - Respiratory culture
  - Wound culture
  - Tissue
  - Fluid culture
  - Fluid culture in bottles
  - Anaerobic culture
  - Fungal culture
  - Acid fast culture
  - Fecal culture
  - Campylobacter culture
  - Legionella culture
  - Legionella urinary antigen
  - MRSA screen
  - Staph aureus screen
  - R/O vancomycin resistant enterococcus
  - C. difficile PCR
  - Gram stain
  - Respiratory viral culture
organisms:
  - Escherichia coli
  - Pseudomonas
  - Klebsiella
  - Staph aureus
  - Staphylococcus
  - Enterococcus
  - Streptococcus
  - Viridans streptococci
  - Proteus
  - Citrobacter
  - Enterobacter
  - Acinetobacter
  - Bacteroides
  - Yeast
  - Mixed bacterial flora
antibiotics:
  - Ampicillin
  - Ampicillin/sulbactam
  - Piperacillin/tazo
  - Cefazolin
  - Ceftriaxone
  - Ceftazidime
  - Cefepime
  - Meropenem
  - Gentamicin
  - Tobramycin
  - Ciprofloxacin
  - Trimethoprim/sulfa
  - Nitrofurantoin
  - Oxacillin
  - Vancomycin
