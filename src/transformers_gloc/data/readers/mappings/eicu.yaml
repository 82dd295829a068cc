# The eICU Collaborative Research Database 2.0. Offsets are minutes from the admission to the unit.
# A patient's hospital stays have no order, so each unit stay is a record of its own. It runs to the hospital discharge.
# Never read: activeupondischarge, and apachePatientResult and apachePredVar, which hold outcomes.
id: patientunitstayid
tables:
  patient:
    patient: uniquepid
    time: 0:minutes
    stay: {start: 0:minutes, end: hospitaldischargeoffset:minutes, died: hospitaldischargestatus=Expired}
    age: age
    sex: gender
    columns:
      ethnicity: {name: Ethnicity, kind: category, type: demographic}
      admissionheight: Height (cm)
      admissionweight: Admission weight (kg)
      hospitaladmitoffset: {name: Time in hospital before the unit (min), scale: -1, type: visit}
      hospitaladmitsource: {name: Admitted to hospital from, kind: category, type: visit}
      unitadmitsource: {name: Admitted to the unit from, kind: category, type: visit}
      unittype: {name: Unit, kind: category, type: visit}
      unitstaytype: {name: Kind of unit stay, kind: category, type: visit}
  # The worst values of the first day, which are known when that day is over.
  apacheApsVar:
    optional: true
    time: 24:hours
    missing: -1
    columns:
      intubated: {name: Intubated on the first day, values: {0: no, 1: yes}}
      vent: {name: Ventilated on the first day, values: {0: no, 1: yes}}
      dialysis: {name: On dialysis, values: {0: no, 1: yes}}
      meds: {name: Too sedated for a coma score, values: {0: no, 1: yes}}
      eyes: Worst first-day GCS eye score (points)
      motor: Worst first-day GCS motor score (points)
      verbal: Worst first-day GCS verbal score (points)
      urine: First-day urine output (mL)
      wbc: Worst first-day white cell count (10^3/uL)
      temperature: Worst first-day temperature (°C)
      respiratoryrate: Worst first-day respiratory rate (/min)
      sodium: Worst first-day sodium (mmol/L)
      heartrate: Worst first-day heart rate (/min)
      meanbp: Worst first-day mean blood pressure (mmHg)
      ph: Worst first-day arterial pH (pH)
      hematocrit: Worst first-day hematocrit (%)
      creatinine: Worst first-day creatinine (mg/dL)
      albumin: Worst first-day albumin (g/dL)
      pao2: Worst first-day PaO2 (mmHg)
      pco2: Worst first-day PaCO2 (mmHg)
      bun: Worst first-day urea nitrogen (mg/dL)
      glucose: Worst first-day glucose (mg/dL)
      bilirubin: Worst first-day bilirubin (mg/dL)
      fio2: Worst first-day FiO2 (%)
  admissionDx:
    optional: true
    known: admitdxenteredoffset:minutes
    code: admitdxpath
    levels: "|"
    type: condition
  diagnosis:
    optional: true
    known: diagnosisoffset:minutes
    code: icd9code
    system: ICD9CM
    name: diagnosisstring
    levels: "|"
  pastHistory:
    optional: true
    time: pasthistoryoffset:minutes
    known: pasthistoryenteredoffset:minutes
    where: pasthistoryvalue!=Performed
    code: pasthistorypath
    levels: /
    type: condition
  treatment:
    optional: true
    time: treatmentoffset:minutes
    code: treatmentstring
    levels: "|"
    type: procedure
  medication:
    optional: true
    time: drugstartoffset:minutes
    known: drugorderoffset:minutes
    end: drugstopoffset:minutes
    where: drugordercancelled!=Yes
    code: drughiclseqno
    name: drugname
    type: drug
  infusionDrug:
    optional: true
    time: infusionoffset:minutes
    code: drugname
    text: drugrate
    type: drug
  admissionDrug:
    optional: true
    time: drugoffset:minutes
    known: drugenteredoffset:minutes
    code: drugname
    type: drug
  lab:
    optional: true
    time: labresultoffset:minutes
    known: labresultrevisedoffset:minutes
    code: labname
    value: labresult
    text: labresulttext
    unit: labmeasurenamesystem
  customLab:
    optional: true
    time: labotheroffset:minutes
    code: labothername
    text: labothervaluetext
    type: measurement
  # An organism is reported days after its culture was taken, and eICU has only the time of taking.
  microLab:
    optional: true
    time: culturetakenoffset:minutes
    columns:
      culturesite: {name: Culture taken, kind: category, type: procedure}
  vitalAperiodic:
    optional: true
    time: observationoffset:minutes
    columns:
      noninvasivesystolic: Cuff systolic blood pressure (mmHg)
      noninvasivediastolic: Cuff diastolic blood pressure (mmHg)
      noninvasivemean: Cuff mean arterial pressure (mmHg)
      paop: Pulmonary artery occlusion pressure (mmHg)
      cardiacoutput: Cardiac output (L/min)
      cardiacinput: Cardiac index (L/min/m2)
      svr: {name: Systemic vascular resistance, kind: number}
      pvr: {name: Pulmonary vascular resistance, kind: number}
  # The monitors' medians of five minutes.
  vitalPeriodic:
    optional: true
    time: observationoffset:minutes
    thin: 1:hours
    columns:
      temperature: Monitored temperature (°C)
      sao2: Oxygen saturation (%)
      heartrate: Monitored heart rate (/min)
      respiration: Monitored respiratory rate (/min)
      cvp: Central venous pressure (mmHg)
      etco2: End-tidal carbon dioxide (mmHg)
      systemicsystolic: Invasive systolic blood pressure (mmHg)
      systemicdiastolic: Invasive diastolic blood pressure (mmHg)
      systemicmean: Invasive mean arterial pressure (mmHg)
      pamean: Mean pulmonary artery pressure (mmHg)
      icp: Intracranial pressure (mmHg)
  nurseCharting:
    optional: true
    time: nursingchartoffset:minutes
    known: nursingchartentryoffset:minutes
    code: [nursingchartcelltypevallabel, nursingchartcelltypevalname]
    text: nursingchartvalue
    type: measurement
  nurseAssessment:
    optional: true
    time: nurseassessoffset:minutes
    known: nurseassessentryoffset:minutes
    code: cellattributepath
    levels: "|"
    text: cellattributevalue
  nurseCare:
    optional: true
    time: nursecareoffset:minutes
    known: nursecareentryoffset:minutes
    code: cellattributepath
    levels: "|"
    text: cellattributevalue
  respiratoryCharting:
    optional: true
    time: respchartoffset:minutes
    known: respchartentryoffset:minutes
    code: respchartvaluelabel
    text: respchartvalue
    type: measurement
  intakeOutput:
    optional: true
    time: intakeoutputoffset:minutes
    known: intakeoutputentryoffset:minutes
    code: cellpath
    levels: "|"
    value: cellvaluenumeric
  physicalExam:
    optional: true
    time: physicalexamoffset:minutes
    code: physicalexampath
    levels: /
    text: physicalexamtext
  carePlanGeneral:
    optional: true
    time: cplitemoffset:minutes
    code: cplgroup
    text: cplitemvalue
