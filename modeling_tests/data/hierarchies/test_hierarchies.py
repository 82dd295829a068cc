from types import SimpleNamespace

import pyarrow as pa
import pytest

from modeling_tests.data.sources import open_data
from transformers_gloc.data.hierarchies import Ccsr, Hierarchy, load_hierarchy
from transformers_gloc.data.hierarchies.standards import icd10_tree
from transformers_gloc.errors import InputError

INFARCTION = ["ICD10CM/I00-I99", "ICD10CM/I20-I25", "ICD10CM/I21", "ICD10CM/I21.0", "ICD10CM/I21.02"]


def dataset(*codes):
    return SimpleNamespace(
        source_format="omop", codes=lambda: pa.table({"code": codes, "description": [""] * len(codes)})
    )


def test_the_papers_example_has_its_path_and_titles():
    hierarchy = Hierarchy()
    assert hierarchy.path("ICD10CM/I21.02") == INFARCTION
    assert hierarchy.path("ICD10CM/I21.02", max_depth=3) == INFARCTION[:3]
    assert hierarchy.title("ICD10CM/I20-I25").startswith("Ischemic heart diseases")
    assert hierarchy.title("ICD9CM/401.9") == "Unspecified essential hypertension"


def test_every_icd10_node_is_under_one_of_the_22_chapters():
    tree = icd10_tree()
    assert sum(parent is None for parent, _ in tree.values()) == 22
    assert all(parent is None or (parent in tree and parent != code) for code, (parent, _) in tree.items())


@pytest.mark.parametrize(
    ("code", "parent"),
    [
        ("ICD10CM/B20", "ICD10CM/B20-B20"),
        ("ICD10CM/I21.0Z", "ICD10CM/I21.0"),
        ("ICD10/I21.0", "ICD10CM/I21.0"),
        ("ICD9CM/401.9", "ICD10CM/I10"),
        ("ICD9CM/401.97", "ICD10CM/I10"),
        ("ICD9CM/428", "ICD10CM/I50"),
        ("ICD9CM/E936.1", "ICD9CM/E936"),
        ("ATC/A02BC01", "ATC/A02BC"),
        ("ATC/A02", "ATC/A"),
        ("ATC/A", None),
        ("LOINC/2524-7", None),
    ],
)
def test_standard_parents(code, parent):
    assert Hierarchy().parents(code) == ([parent] if parent else [])


def test_given_parents_join_the_standard_tree_and_a_cycle_is_broken():
    rows = [("LOCAL/mi", ["ICD10CM/I2102", "LOCAL/a"]), ("LOCAL/a", ["LOCAL/b"]), ("LOCAL/b", ["LOCAL/a"])]
    hierarchy = Hierarchy({"code": code, "parent_codes": parents} for code, parents in rows)
    assert set(hierarchy.path("LOCAL/mi")) > {*INFARCTION, "LOCAL/a"}
    assert sorted([hierarchy.depth("LOCAL/a"), hierarchy.depth("LOCAL/b")]) == [1, 2]
    assert hierarchy.nearest("LOCAL/mi", set(INFARCTION[:3])) == ["ICD10CM/I21"]


def test_a_table_gives_titles_and_parents(tmp_path):
    (tmp_path / "t.csv").write_text("code,description,parent_codes\nATC/A02,Antacids,\nX/1,Mine,ATC/A02BC|X/0\n")
    hierarchy = load_hierarchy(dataset("X/1"), [tmp_path / "t.csv"])
    assert hierarchy.path("X/1") == ["ATC/A", "X/0", "ATC/A02", "ATC/A02B", "ATC/A02BC", "X/1"]
    assert hierarchy.title("ATC/A02") == "Antacids"


def test_an_omop_vocabulary_gives_every_level(tmp_path):
    concepts = "".join(f"{n}\tLevel {n}\tSNOMED\tc{n}\n" for n in (1, 2, 3, 4))
    (tmp_path / "CONCEPT.csv").write_text("concept_id\tconcept_name\tvocabulary_id\tconcept_code\n" + concepts)
    links = "1\t2\t1\n2\t3\t1\n1\t3\t2\n3\t3\t0\n1\t4\t1\n"
    header = "ancestor_concept_id\tdescendant_concept_id\tmin_levels_of_separation\n"
    (tmp_path / "CONCEPT_ANCESTOR.csv").write_text(header + links)
    hierarchy = load_hierarchy(dataset("SNOMED/c3"), [tmp_path])
    assert [hierarchy.title(code) for code in hierarchy.path("SNOMED/c3")] == ["Level 1", "Level 2", "Level 3"]


def test_athenas_stray_quotation_marks_are_text(tmp_path):
    names = ['"Wholly quoted"', *["Plain"] * 40_000, 'Needle 5" long']
    rows = "".join(f"{n}\t{name}\tSNOMED\tc{n}\n" for n, name in enumerate(names))
    (tmp_path / "CONCEPT.csv").write_text("concept_id\tconcept_name\tvocabulary_id\tconcept_code\n" + rows)
    header = "ancestor_concept_id\tdescendant_concept_id\tmin_levels_of_separation\n"
    (tmp_path / "CONCEPT_ANCESTOR.csv").write_text(header + "0\t40001\t1\n")
    hierarchy = load_hierarchy(dataset("SNOMED/c40001"), [tmp_path])
    assert [hierarchy.title(code) for code in hierarchy.path("SNOMED/c40001")] == [names[0], names[-1]]
    assert load_hierarchy(dataset("SNOMED/c40001"), [tmp_path / "CONCEPT.csv"]).title("SNOMED/c40001") == names[-1]


@pytest.mark.parametrize(
    ("name", "problem"), [("absent.csv", "does not exist"), ("t.csv", "column"), ("", "no concept")]
)
def test_a_bad_hierarchy_is_named(tmp_path, name, problem):
    (tmp_path / "t.csv").write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match=problem):
        load_hierarchy(dataset("X/1"), [tmp_path / name])


def test_both_icd_versions_and_categories_have_a_ccsr_class():
    ccsr = Ccsr()
    for code in ("ICD10CM/I50.22", "ICD10CM/I50", "ICD10CM/I50.2Z", "ICD9CM/428.0"):
        assert ccsr.classes(code) == {"CIR019"}
    assert ccsr.classes("ATC/A02BC01") == set()


def test_the_wide_ccsr_layout_and_a_wrong_file(tmp_path):
    file = tmp_path / "ccsr.csv"
    file.write_text(
        "'CODE','TEXT','DEFAULT','TEXT','CCSR 1','TEXT'\n'A000',Cholera,'XXX000',No,'DIG001',\"Gut, ill\"\n"
    )
    assert (Ccsr(file).classes("ICD10CM/A00.0"), Ccsr(file).titles) == ({"DIG001"}, {"DIG001": "Gut, ill"})
    file.write_text("a,b\n")
    with pytest.raises(InputError, match="maps no code"):
        Ccsr(file)


def test_ahrqs_full_mapping_gives_a_code_several_classes():
    ccsr = Ccsr(open_data("ccsr") / "dx_to_ccsr_v2023-1.csv.gz")
    assert ccsr.classes("ICD9CM/001.0") == {"DIG001", "INF003"}
    assert len(ccsr.titles) > 500
