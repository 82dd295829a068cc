# The PhysioNet/CinC Challenge 2019. A test that the 2012 challenge also has keeps its code and name from there.
# The challenge documents lactate in mg/dL and magnesium in mmol/dL. The units here are those that the values are in.
id: subject_id
tables:
  stays:
    time: 0:hours
    # A septic patient's file ends soon after the onset, so its end is no discharge and is not read.
    stay: {start: 0:hours}
    age: Age
    sex: {column: Gender, female: 0, male: 1}
    columns:
      Unit1: {name: ICU type, values: {1: medical, 0: surgical}, type: visit}
      HospAdmTime: {name: Time in hospital before the ICU (h), scale: -1, type: visit}
  hours:
    time: ICULOS:hours
    labels:
      sepsis: {target: SepsisLabel, question: "Will this patient have sepsis within 6 hours?"}
    columns:
      ICULOS: {name: Time in the ICU (h), type: visit}
      HR: {name: Heart rate (bpm), code: PHYSIONET//HR}
      O2Sat: {name: Pulse oximetry (%), code: PHYSIONET//O2Sat}
      Temp: {name: Temperature (°C), code: PHYSIONET//Temp}
      SBP: {name: Systolic blood pressure (mmHg), code: PHYSIONET//SBP}
      MAP: {name: Mean arterial pressure (mmHg), code: PHYSIONET//MAP}
      DBP: {name: Diastolic blood pressure (mmHg), code: PHYSIONET//DBP}
      Resp: {name: Respiratory rate (bpm), code: PHYSIONET//RespRate}
      EtCO2: {name: End-tidal carbon dioxide (mmHg), code: PHYSIONET//EtCO2}
      BaseExcess: {name: Base excess (mmol/L), code: PHYSIONET//BaseExcess}
      HCO3: {name: Serum bicarbonate (mmol/L), code: PHYSIONET//HCO3}
      FiO2: {name: Fraction of inspired oxygen (fraction), code: PHYSIONET//FiO2}
      pH: {name: Arterial pH (pH), code: PHYSIONET//pH}
      PaCO2: {name: Arterial carbon dioxide pressure (mmHg), code: PHYSIONET//PaCO2}
      SaO2: {name: Oxygen saturation (%), code: PHYSIONET//SaO2}
      AST: {name: Aspartate transaminase (IU/L), code: PHYSIONET//AST}
      BUN: {name: Blood urea nitrogen (mg/dL), code: PHYSIONET//BUN}
      Alkalinephos: {name: Alkaline phosphatase (IU/L), code: PHYSIONET//ALP}
      Calcium: {name: Serum calcium (mg/dL), code: PHYSIONET//Calcium}
      Chloride: {name: Serum chloride (mmol/L), code: PHYSIONET//Chloride}
      Creatinine: {name: Serum creatinine (mg/dL), code: PHYSIONET//Creatinine}
      Bilirubin_direct: {name: Direct bilirubin (mg/dL), code: PHYSIONET//DirectBilirubin}
      Glucose: {name: Serum glucose (mg/dL), code: PHYSIONET//Glucose}
      Lactate: {name: Lactate (mmol/L), code: PHYSIONET//Lactate}
      Magnesium: {name: Serum magnesium (mg/dL), code: PHYSIONET//Magnesium}
      Phosphate: {name: Serum phosphate (mg/dL), code: PHYSIONET//Phosphate}
      Potassium: {name: Serum potassium (mEq/L), code: PHYSIONET//K}
      Bilirubin_total: {name: Bilirubin (mg/dL), code: PHYSIONET//Bilirubin}
      TroponinI: {name: Troponin I (µg/L), code: PHYSIONET//TroponinI}
      Hct: {name: Hematocrit (%), code: PHYSIONET//HCT}
      Hgb: {name: Hemoglobin (g/dL), code: PHYSIONET//Hgb}
      PTT: {name: Partial thromboplastin time (s), code: PHYSIONET//PTT}
      WBC: {name: White blood cell count (cells/nL), code: PHYSIONET//WBC}
      Fibrinogen: {name: Fibrinogen (mg/dL), code: PHYSIONET//Fibrinogen}
      Platelets: {name: Platelet count (cells/nL), code: PHYSIONET//Platelets}
